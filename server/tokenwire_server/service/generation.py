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
from tokenwire.v1.generation_pb2 import Usage, WeightsChange
from tokenwire_server.chat.job import Step
from tokenwire_server.engines.base import Abort, Outbox
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.admission import Admission
from tokenwire_server.service.calls import OpenCall
from tokenwire_server.service.chunk_scheduler import ChunkScheduler
from tokenwire_server.service.gate import Gate
from tokenwire_server.service.lifecycle import Lifecycle
from tokenwire_server.service.plans import Chunk, Plan
from tokenwire_server.telemetry.metrics import Metrics


@dataclass(frozen=True, slots=True)
class GenerationContext:
    """The parts of the service that every generation uses."""

    admission: Admission
    scheduler: ChunkScheduler
    lifecycle: Lifecycle
    metrics: Metrics
    gate: Gate


@dataclass(slots=True)
class _Run:
    choice: Choice
    outbox: Outbox
    abort: Abort
    version: str
    """Of the weights that give the steps which are read next."""
    told_version: str | None = None
    """The last version that the caller knows this choice to have. None before its first step."""
    last_step_at: float = 0.0


class Generation(Generic[Chunk]):
    """Entering takes the plan's places in the queue. Leaving frees them, and aborts what runs."""

    def __init__(self, plan: Plan[Chunk], call: OpenCall, context: GenerationContext) -> None:
        self._plan: Plan[Chunk] = plan
        self._call = call
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._ready: deque[int] = deque()  # Choices with unread reports, longest waiting first.
        self._requested: asyncio.Future[Chunk] | None = None
        self._task: asyncio.Task[Any] | None = None  # Set once the engine has been asked.
        self._started = 0
        self._usage: Usage | None = None
        self._first_version = ""
        self._changes: dict[int, list[WeightsChange]] = {}  # By choice, until its next chunk.
        self._is_first_chunk = True
        self.is_submitting = True
        self.running: dict[int, _Run] = {}

    def __enter__(self) -> Self:
        self._context.admission.admit(self._plan.size)
        return self

    def __exit__(self, *_: object) -> None:
        while self.running:
            self.running.popitem()[1].abort()
        self._context.gate.passed.discard(self)
        self._context.admission.release(self._plan.size)
        self._context.admission.started -= self._started
        if self._task:
            self._count(self._usage or self._plan.usage())

    async def start(self) -> None:
        engine = self._plan.model.engine
        assert engine
        if self._call.failure:
            raise self._call.failure
        self._task = self._call.waiting = asyncio.current_task()
        await (gate := self._context.gate).enter(self)
        for choice in self._plan.choices:
            outbox = Outbox(partial(self._on_report, choice.index))
            abort = await engine.start(choice.job, outbox)
            self.running[choice.index] = _Run(choice, outbox, abort, gate.version)
        self.is_submitting = False

    def note_weights(self, version: str) -> None:
        for run in self.running.values():
            run.outbox.put(version)

    def abort(self, failure: TokenwireError) -> None:
        """The jobs end at once, though a slow reader learns of it only at its next chunk."""
        if self.running:
            self._call.interrupt(failure)
        for run in self.running.values():
            run.abort()

    def next_chunk(self) -> asyncio.Future[Chunk]:
        """Call it only while some choice is `running`."""
        if self._call.failure:
            raise self._call.failure
        self._call.waiting = self._task
        requested = self._requested = self._loop.create_future()
        if self._ready:
            self._context.scheduler.enqueue(self._deliver_chunk)
        return requested

    def _on_report(self, index: int) -> None:
        if self._requested and not self._ready:
            self._context.scheduler.enqueue(self._deliver_chunk)
        self._ready.append(index)

    def _deliver_chunk(self) -> None:
        if not (requested := self._requested) or requested.cancelled():
            return
        try:
            while (chunk := self._read()) is None:
                if not self._ready:
                    return
        except BaseException as error:
            requested.set_exception(_for_a_future(error))
        else:
            requested.set_result(chunk)
        self._requested = self._call.waiting = None

    def _read(self) -> Chunk | None:
        index = self._ready.popleft()
        if not (run := self.running.get(index)):
            return None
        step = run.outbox.unread.pop(0)
        if run.outbox.unread:
            self._ready.append(index)
        if not isinstance(step, Step):
            if isinstance(step, str):
                run.version = step
                return None
            raise step or InternalError("the engine ended the sequence without finishing it")
        context, now = self._context, time.monotonic()
        context.lifecycle.steps += 1
        if run.last_step_at:
            context.metrics.between_tokens.observe((now - run.last_step_at) / len(step.token_ids))
        else:
            self._started += 1
            context.admission.started += 1
            context.metrics.first_token.observe(now - self._call.started)
        run.last_step_at = now
        if run.version is not run.told_version:
            self._note_version(run)
        delta = run.choice.feed(step)
        chunk = self._plan.chunk(delta)
        if (self._is_first_chunk or self._changes) and chunk is not None:
            self._tell_versions(self._plan.earlier[0] if self._plan.earlier else chunk)
        if self._plan.reports_usage and chunk is not None:
            for own in self._plan.earlier:
                own.running_usage.CopyFrom(self._plan.usage())
            chunk.running_usage.CopyFrom(self._plan.usage())
        if delta.finish:
            self.running.pop(index).abort()
            if not self.running:
                assert chunk is not None
                self._usage = self._plan.usage()
                chunk.usage.CopyFrom(self._usage)
        return chunk

    def _note_version(self, run: _Run) -> None:
        self._first_version = self._first_version or run.version
        if run.told_version or run.version != self._first_version:
            change = WeightsChange(token_index=run.choice.generated, weights_version=run.version)
            self._changes.setdefault(run.choice.index, []).append(change)
        run.told_version = run.version

    def _tell_versions(self, chunk: Chunk) -> None:
        if self._is_first_chunk:
            chunk.weights_version, self._is_first_chunk = self._first_version, False
        chunk.weights_changes.extend(self._changes.pop(chunk.index, ()))

    def _count(self, usage: Usage) -> None:
        tokens = self._context.metrics.tokens
        tokens["prompt"] += usage.prompt_tokens
        tokens["cached"] += usage.cached_tokens
        tokens["completion"] += usage.completion_tokens
        tokens["unknown"] += sum(choice.unknown_tokens for choice in self._plan.choices)
        self._call.fields["prompt_tokens"] = usage.prompt_tokens
        self._call.fields["completion_tokens"] = usage.completion_tokens


def _for_a_future(error: BaseException) -> Exception:
    """Wraps an unexpected error: a future cannot hold StopIteration, and a Rust library's
    panic is a BaseException, which the callers would not catch.
    """
    if isinstance(error, TokenwireError):
        return error
    failure = RuntimeError("a chunk could not be made")
    failure.__cause__ = error
    return failure
