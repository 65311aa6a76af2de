"""A client's pool of gRPC channels, and the choice of a channel for each call.

The server's kernel gives each connection to a worker at random, so some workers get more. Calls
therefore go round the workers, and then round each worker's channels. The trailers of a health
check say which worker a channel has reached.
"""

import asyncio
import itertools
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal
from weakref import WeakSet

import grpc

from tokenwire.v1 import (
    admin_pb2_grpc,
    audio_pb2_grpc,
    chat_pb2_grpc,
    completion_pb2_grpc,
    embedding_pb2_grpc,
    model_pb2_grpc,
    tokenizer_pb2_grpc,
)
from tokenwire.wire.constants import WORKER_COUNT_KEY, WORKER_KEY
from tokenwire.wire.multiplex import Multiplexer

_SECONDS_BETWEEN_CHECKS = 10  # A connection that is made anew may reach another worker.
_MAX_CHANNELS_PER_WORKER = 16


class Stubs:
    """The generated stubs on a client's channel. Pass `client.metadata` with each call."""

    def __init__(self, channel: Any) -> None:
        self.chat: Any = chat_pb2_grpc.ChatServiceStub(channel)
        self.completion: Any = completion_pb2_grpc.CompletionServiceStub(channel)
        self.tokenizer: Any = tokenizer_pb2_grpc.TokenizerServiceStub(channel)
        self.model: Any = model_pb2_grpc.ModelServiceStub(channel)
        self.embedding: Any = embedding_pb2_grpc.EmbeddingServiceStub(channel)
        self.audio: Any = audio_pb2_grpc.AudioServiceStub(channel)
        self.admin: Any = admin_pb2_grpc.AdminServiceStub(channel)


class PooledChannel:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.stubs = Stubs(channel)
        self.worker: object = self
        """The worker's id. Until that is known, the channel counts as a separate worker."""


class ChannelPool:
    def __init__(self, open_channel: Callable[[], Any], count: int | Literal["auto"]) -> None:
        self.all = [PooledChannel(open_channel()) for _ in range(1 if count == "auto" else count)]
        self.multiplexer: Multiplexer | None = None
        """The shared streams on these channels, once a call has asked for them."""
        self.all_multiplexers: WeakSet[Multiplexer] = WeakSet()
        """With those of `chat_many`, which each have their own."""
        self._open_channel = open_channel
        self._may_grow = count == "auto"
        self._lock = threading.RLock()  # A blocking channel's callbacks run on gRPC's threads.
        self._by_worker = [itertools.cycle(self.all)]
        self._call_numbers = itertools.count()
        self._next_check = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    def channels_to_close(self) -> list[Any]:
        """Returns every channel, and stops the pool from opening more."""
        with self._lock:
            self._may_grow = False
            return [pooled.channel for pooled in self.all]

    def next(self, session_id: str = "") -> PooledChannel:
        if (self._may_grow or len(self.all) > 1) and (now := time.monotonic()) >= self._next_check:
            self._next_check = now + _SECONDS_BETWEEN_CHECKS
            for pooled in self.all[:]:
                self._ask_for_worker(pooled)
        if session_id:  # So it also stays on one worker, whose own cache has its history.
            return self.all[zlib.crc32(session_id.encode()) % len(self.all)]
        groups = self._by_worker
        return next(groups[next(self._call_numbers) % len(groups)])

    def _ask_for_worker(self, pooled: PooledChannel) -> None:
        """Asks in the background which worker the channel has reached."""
        check = pooled.channel.unary_unary("/grpc.health.v1.Health/Check")
        if isinstance(pooled.channel, grpc.aio.Channel):
            call = check(b"", timeout=_SECONDS_BETWEEN_CHECKS)

            async def record() -> None:
                with suppress(grpc.RpcError):
                    self._record_worker(pooled, await call.trailing_metadata())

            self._tasks.add(task := asyncio.create_task(record()))
            task.add_done_callback(self._tasks.remove)
        else:
            future = check.future(b"", timeout=_SECONDS_BETWEEN_CHECKS)
            future.add_done_callback(
                lambda done: self._record_worker(pooled, done.trailing_metadata())
            )

    def _record_worker(self, pooled: PooledChannel, trailers: Any) -> None:
        """Regroups the channels, and with "auto" opens more while a worker has none."""
        metadata = dict(tuple(trailers or ()))
        with self._lock:
            pooled.worker = metadata.get(WORKER_KEY, pooled)
            groups: dict[object, list[PooledChannel]] = {}
            for member in self.all:
                groups.setdefault(member.worker, []).append(member)
            self._by_worker = list(map(itertools.cycle, groups.values()))
            workers = int(metadata.get(WORKER_COUNT_KEY, 1)) if self._may_grow else 0
            room = workers * _MAX_CHANNELS_PER_WORKER - len(self.all)
            added = [
                PooledChannel(self._open_channel()) for _ in range(min(workers - len(groups), room))
            ]
            self.all += added
            for member in added:
                self._ask_for_worker(member)
