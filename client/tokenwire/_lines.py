"""A client's connections, and whose turn it is.

The server's kernel gives each connection to a worker at random, so some workers get more. Calls
therefore take turns among the workers first, and a health check says which one has a connection.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import grpc

from tokenwire.v1 import (
    admin_pb2_grpc,
    chat_pb2_grpc,
    completion_pb2_grpc,
    embedding_pb2_grpc,
    model_pb2_grpc,
    tokenizer_pb2_grpc,
)
from tokenwire.wire.constants import WORKER_COUNT_KEY, WORKER_KEY

_SECONDS_BETWEEN_CHECKS = 10  # A connection that is made anew may reach another worker.
_MOST_LINES_PER_WORKER = 16


class Stubs:
    """The generated stubs on a client's channel. Pass `client.metadata` with each call."""

    def __init__(self, channel: Any) -> None:
        self.chat: Any = chat_pb2_grpc.ChatServiceStub(channel)
        self.completion: Any = completion_pb2_grpc.CompletionServiceStub(channel)
        self.tokenizer: Any = tokenizer_pb2_grpc.TokenizerServiceStub(channel)
        self.model: Any = model_pb2_grpc.ModelServiceStub(channel)
        self.embedding: Any = embedding_pb2_grpc.EmbeddingServiceStub(channel)
        self.admin: Any = admin_pb2_grpc.AdminServiceStub(channel)


class Line:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.stubs = Stubs(channel)
        self.worker: object = self
        """Until it is known, the line counts as a worker of its own."""


class Lines:
    def __init__(self, open_channel: Callable[[], Any], count: int | Literal["auto"]) -> None:
        self.all = [Line(open_channel()) for _ in range(1 if count == "auto" else count)]
        self._open_channel = open_channel
        self._may_grow = count == "auto"
        self._lock = threading.RLock()  # A blocking channel answers on a thread of gRPC's.
        self._by_worker = [itertools.cycle(self.all)]
        self._turns = itertools.count()
        self._next_check = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    def channels_to_close(self) -> list[Any]:
        """No more are opened after this."""
        with self._lock:
            self._may_grow = False
            return [line.channel for line in self.all]

    def next(self) -> Line:
        if (self._may_grow or len(self.all) > 1) and (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _SECONDS_BETWEEN_CHECKS
            for line in self.all[:]:
                self._check(line)
        groups = self._by_worker
        return next(groups[next(self._turns) % len(groups)])

    def _check(self, line: Line) -> None:
        """Nothing waits for the answer."""
        check = line.channel.unary_unary("/grpc.health.v1.Health/Check")
        if isinstance(line.channel, grpc.aio.Channel):
            call = check(b"", timeout=_SECONDS_BETWEEN_CHECKS)

            async def note() -> None:
                with suppress(grpc.RpcError):
                    self._note(line, await call.trailing_metadata())

            self._tasks.add(task := asyncio.create_task(note()))
            task.add_done_callback(self._tasks.remove)
        else:
            future = check.future(b"", timeout=_SECONDS_BETWEEN_CHECKS)
            future.add_done_callback(lambda done: self._note(line, done.trailing_metadata()))

    def _note(self, line: Line, trailers: Any) -> None:
        facts = dict(tuple(trailers or ()))
        with self._lock:
            line.worker = facts.get(WORKER_KEY, line)
            groups: dict[object, list[Line]] = {}
            for each in self.all:
                groups.setdefault(each.worker, []).append(each)
            self._by_worker = list(map(itertools.cycle, groups.values()))
            workers = int(facts.get(WORKER_COUNT_KEY, 1)) if self._may_grow else 0
            room = workers * _MOST_LINES_PER_WORKER - len(self.all)
            added = [Line(self._open_channel()) for _ in range(min(workers - len(groups), room))]
            self.all += added
            for each in added:
                self._check(each)
