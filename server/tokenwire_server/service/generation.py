"""Runs a plan's choices on the engine, as one sequence of chunks.

A chunk is made only while its reader waits for one, so a slow reader holds back just its own ids.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self

from tokenwire.errors import InternalError, TokenwireError
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.chat.job import Step
from tokenwire_server.engines.base import Abort, Outbox
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.admission import Admission
from tokenwire_server.service.calls import OpenCall
from tokenwire_server.service.lifecycle import Lifecycle
from tokenwire_server.service.plans import Chunk, Plan
from tokenwire_server.service.turns import Turns
from tokenwire_server.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class Traffic:
    """What all generations share."""

    admission: Admission
    turns: Turns
    lifecycle: Lifecycle
    metrics: Metrics


@dataclass(slots=True)
class _Run:
    choice: Choice
    outbox: Outbox
    abort: Abort
    last_step_at: float = 0.0


class Generation(Generic[Chunk]):
    """Entering takes the plan's places in the queue. Leaving frees them, and aborts what runs."""

    def __init__(self, plan: Plan[Chunk], call: OpenCall, traffic: Traffic) -> None:
        self._plan: Plan[Chunk] = plan
        self._call = call
        self._traffic = traffic
        self._loop = asyncio.get_running_loop()
        self._ready: deque[int] = deque()  # The choices that have unread reports, in turn.
        self._wanted: asyncio.Future[Chunk] | None = None
        self._task: asyncio.Task[Any] | None = None  # Set once the engine has been asked.
        self._started = 0
        self._usage: Usage | None = None
        self.running: dict[int, _Run] = {}

    def __enter__(self) -> Self:
        self._traffic.admission.admit(self._plan.size)
        return self

    def __exit__(self, *_: object) -> None:
        while self.running:
            self.running.popitem()[1].abort()
        self._traffic.admission.release(self._plan.size)
        self._traffic.admission.started -= self._started
        if self._task:
            self._count(self._usage or self._plan.usage())

    async def start(self) -> None:
        engine = self._plan.model.engine
        assert engine
        if self._call.failure:
            raise self._call.failure
        self._task = self._call.waiting = asyncio.current_task()
        for choice in self._plan.choices:
            outbox = Outbox(partial(self._announce, choice.index))
            self.running[choice.index] = _Run(
                choice, outbox, await engine.start(choice.job, outbox)
            )

    def next_chunk(self) -> asyncio.Future[Chunk]:
        """Call it only while some choice is `running`."""
        if self._call.failure:
            raise self._call.failure
        self._call.waiting = self._task
        wanted = self._wanted = self._loop.create_future()
        if self._ready:
            self._traffic.turns.ask(self._serve)
        return wanted

    def _announce(self, index: int) -> None:
        if self._wanted and not self._ready:
            self._traffic.turns.ask(self._serve)
        self._ready.append(index)

    def _serve(self) -> None:
        if not (wanted := self._wanted) or wanted.cancelled():
            return
        try:
            while (chunk := self._read()) is None:
                if not self._ready:
                    return
        except BaseException as error:
            wanted.set_exception(_for_a_future(error))
        else:
            wanted.set_result(chunk)
        self._wanted = self._call.waiting = None

    def _read(self) -> Chunk | None:
        index = self._ready.popleft()
        if not (run := self.running.get(index)):
            return None
        step = run.outbox.unread.pop(0)
        if run.outbox.unread:
            self._ready.append(index)
        if not isinstance(step, Step):
            raise step or InternalError("the engine ended the sequence without finishing it")
        traffic, now = self._traffic, time.monotonic()
        traffic.lifecycle.steps += 1
        if run.last_step_at:
            traffic.metrics.between_tokens.observe((now - run.last_step_at) / len(step.token_ids))
        else:
            self._started += 1
            traffic.admission.started += 1
            traffic.metrics.first_token.observe(now - self._call.started)
        run.last_step_at = now
        delta = run.choice.feed(step)
        chunk = self._plan.chunk(delta)
        if delta.finish:
            self.running.pop(index).abort()
            if not self.running:
                assert chunk is not None
                self._usage = self._plan.usage()
                chunk.usage.CopyFrom(self._usage)
        return chunk

    def _count(self, usage: Usage) -> None:
        tokens = self._traffic.metrics.tokens
        tokens["prompt"] += usage.prompt_tokens
        tokens["cached"] += usage.cached_tokens
        tokens["completion"] += usage.completion_tokens
        tokens["unknown"] += sum(choice.unknown_tokens for choice in self._plan.choices)
        self._call.fields["prompt_tokens"] = usage.prompt_tokens
        self._call.fields["completion_tokens"] = usage.completion_tokens


def _for_a_future(error: BaseException) -> Exception:
    """A future refuses StopIteration, and a Rust panic is no Exception for callers to catch."""
    if isinstance(error, TokenwireError):
        return error
    failure = RuntimeError("a chunk could not be made")
    failure.__cause__ = error
    return failure
