"""Runs a plan's choices on the engine, as one sequence of chunks.

Every token passes through `next_chunk`, and each frame between a call's task and that method's
wait is entered twice for it. So there are no generators here, and no task for each choice.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self

from tokenwire.errors import InternalError
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.engines.base import Abort, Outbox, Step
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.admission import Admission
from tokenwire_server.service.calls import OpenCall
from tokenwire_server.service.lifecycle import Lifecycle
from tokenwire_server.service.plans import Chunk, Plan
from tokenwire_server.service.time_slices import TimeSlices
from tokenwire_server.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class Traffic:
    """What all generations share."""

    admission: Admission
    slices: TimeSlices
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
        self._arrival: asyncio.Future[None] | None = None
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

    async def next_chunk(self) -> Chunk:
        """Call it only while some choice is `running`."""
        call = self._call
        if call.failure:
            raise call.failure
        call.waiting = self._task
        while True:
            if not self._ready:
                self._arrival = self._loop.create_future()
                await self._arrival
            now = time.monotonic()
            if turn := self._traffic.slices.take(now):
                await turn
            if (chunk := self._read(now)) is not None:
                call.waiting = None
                return chunk

    def _announce(self, index: int) -> None:
        self._ready.append(index)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)

    def _read(self, now: float) -> Chunk | None:
        index = self._ready.popleft()
        if not (run := self.running.get(index)):
            return None
        step = run.outbox.unread.pop(0)
        if run.outbox.unread:
            self._ready.append(index)
        if not isinstance(step, Step):
            raise step or InternalError("the engine ended the sequence without finishing it")
        traffic = self._traffic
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
