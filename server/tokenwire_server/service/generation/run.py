"""Runs a plan's choices on the engine, as one sequence of chunks.

A chunk is made when its reader waits for one, so tokens that arrive meanwhile share it. If the
reader stays away, chunks are made without it, so that its stop strings still end the choices.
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
from tokenwire_server.intake.costs import ReplyCost
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.admission import Admission
from tokenwire_server.service.call_record import OpenCall
from tokenwire_server.service.generation.backlog import Backlog, Rounds
from tokenwire_server.service.generation.chunks import as_one_piece
from tokenwire_server.service.generation.gate import Gate
from tokenwire_server.service.generation.plan import Chunk, Plan
from tokenwire_server.service.generation.scheduler import ChunkScheduler
from tokenwire_server.service.lifecycle import Lifecycle
from tokenwire_server.telemetry.metrics import Metrics

_LEEWAY = 1 << 20  # A full budget does not end a stream over the few chunks that are on their way.


@dataclass(frozen=True, slots=True)
class GenerationContext:
    """The parts of the service that every generation uses."""

    admission: Admission
    scheduler: ChunkScheduler
    lifecycle: Lifecycle
    metrics: Metrics
    gate: Gate
    rounds: Rounds
    client_timeout: float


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
        self._running: dict[int, _Run] = {}
        self._places = 0
        self._backlog: Backlog[Chunk] = Backlog(context.client_timeout)
        self._is_reading_ahead = False
        self._memory = call.caller.memory
        self._fixed_memory = 0
        self._cost: ReplyCost | None = None

    def __enter__(self) -> Self:
        self._context.admission.admit(self._plan.size)
        self._places = self._plan.size
        return self

    def __exit__(self, *_: object) -> None:
        self._context.gate.passed.discard(self)
        self._leave_engine()
        if self._task:
            self._count(self._usage or self._plan.usage())

    @property
    def has_more(self) -> bool:
        return self._usage is None or bool(self._backlog.chunks)

    async def reserve(self, request_memory: int) -> None:
        """Once the plan is prepared, trades the memory for that work for the reply's."""
        memory, jobs = self._memory, [choice.job for choice in self._plan.choices]
        cost = self._cost = ReplyCost(jobs, self._plan.n, self._call.caller.keeps_reply)
        fixed = self._fixed_memory = request_memory + cost.fixed
        size = max(min(fixed + cost.expected, memory.budget.largest), fixed + cost.certain)
        memory.lower_to(size)
        await memory.raise_to(size)

    async def reserve_sending(self) -> None:
        """For a reply that was kept whole, and is now to be written out."""
        assert self._cost
        await self._memory.raise_to(self._fixed_memory + self._generated * self._cost.when_sent)

    async def start(self) -> None:
        engine = self._plan.engine
        if self._call.failure:
            raise self._call.failure
        self._task = self._call.waiting = asyncio.current_task()
        await (gate := self._context.gate).enter(self)
        for choice in self._plan.choices:
            outbox = Outbox(partial(self._on_report, choice.index), self._plan.stream_interval)
            choice.job.cache_salt = gate.salt_for(choice.job.cache_salt)
            abort = await engine.start(choice.job, outbox)
            self._running[choice.index] = _Run(choice, outbox, abort, gate.version)
        self.is_submitting = False
        self._context.rounds.start()

    def note_weights(self, version: str) -> None:
        for run in self._running.values():
            run.outbox.put(version)

    def abort(self, failure: TokenwireError) -> None:
        """The jobs end at once, though a slow reader learns of it only at its next chunk."""
        if self._running:
            self._call.interrupt(failure)
            self._leave_engine()

    def next_chunk(self) -> asyncio.Future[Chunk]:
        """Call it only while it `has_more`."""
        backlog, requested = self._backlog, self._loop.create_future()
        backlog.away_since = None
        if backlog.chunks:
            # Not at once, or a reader with a long backlog would keep the event loop to itself.
            self._loop.call_soon(_deliver, requested, backlog.take())
            return requested
        if self._call.failure:
            raise self._call.failure
        self._call.waiting, self._requested = self._task, requested
        if self._ready:
            self._context.scheduler.enqueue(self._deliver_chunk)
        return requested

    def look_after(self, now: float) -> None:
        if self.is_submitting or self._call.caller.cut_off:
            return
        assert self._cost
        failure: TokenwireError | None = None
        is_away = self._requested is None and not self._plan.unscored
        if self._ready:
            reports = sum(len(run.outbox.unread) for run in self._running.values())
            self._backlog.unmade = reports * self._cost.unread_report
        else:
            self._backlog.unmade = 0
        if is_away and not self._call.caller.keeps_reply:
            failure = self._backlog.failure(now)
        size = self._fixed_memory + self._backlog.size + self._backlog.unmade
        if self._cost.while_generating:
            size += self._generated * self._cost.while_generating
        is_short = not self._memory.try_raise_to(size) and size - self._memory.size > _LEEWAY
        if is_short and not failure:
            failure = self._memory.refusal(size)
        if failure:
            self._cut_off(failure)
        elif is_away and self._ready and not self._is_reading_ahead:
            self._is_reading_ahead = True
            self._context.scheduler.enqueue(self._read_ahead)

    @property
    def _generated(self) -> int:
        return sum(choice.generated for choice in self._plan.choices)

    def _cut_off(self, failure: TokenwireError) -> None:
        """The task may be blocked in its transport, which then sends the failure."""
        assert self._task
        self._backlog.clear()
        self._leave_engine()
        if self._call.waiting:
            self._call.interrupt(failure)
        else:
            self._call.caller.cut_off = failure
            self._task.cancel()

    def _leave_engine(self) -> None:
        while self._running:
            self._running.popitem()[1].abort()
        self._context.admission.release(self._places)
        self._context.admission.started -= self._started
        self._places = self._started = 0

    def _on_report(self, index: int) -> None:
        if self._requested and not self._ready:
            self._context.scheduler.enqueue(self._deliver_chunk)
        self._ready.append(index)

    def _deliver_chunk(self) -> None:
        if not (requested := self._requested) or requested.cancelled():
            return
        try:
            chunk = None
            while chunk is None:
                if not self._ready:
                    return
                chunk = self._read()
            if self._plan.earlier:
                self._hold(chunk)
                chunk = self._backlog.take()
        except BaseException as error:
            requested.set_exception(_for_a_future(error))
        else:
            requested.set_result(chunk)
        self._requested = self._call.waiting = None

    def _read_ahead(self) -> None:
        self._is_reading_ahead = False
        if self._requested or not self._ready or self._backlog.is_full:
            return
        try:
            if (chunk := self._read()) is not None:
                self._hold(chunk)
        except BaseException as error:
            self.abort(self._call.public(error))
        self._is_reading_ahead = True
        self._context.scheduler.enqueue(self._read_ahead)

    def _hold(self, chunk: Chunk) -> None:
        for own in self._plan.earlier:
            self._backlog.add(own)
        self._backlog.add(chunk)
        self._plan.earlier = []

    def _read(self) -> Chunk | None:
        index = self._ready.popleft()
        if not (run := self._running.get(index)):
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
        if (
            (send := self._call.caller.send_piece)
            and self._requested
            and delta.events
            and not (delta.finish or self._changes)
            and (piece := as_one_piece(delta.events))
            and send(index, piece)
        ):
            return None
        chunk = self._plan.chunk(delta)
        if (self._is_first_chunk or self._changes) and chunk is not None:
            self._tell_versions(self._plan.earlier[0] if self._plan.earlier else chunk)
        if self._plan.reports_usage and chunk is not None:
            for own in self._plan.earlier:
                own.running_usage.CopyFrom(self._plan.usage())
            chunk.running_usage.CopyFrom(self._plan.usage())
        if delta.finish:
            self._running.pop(index).abort()
            if not self._running:
                assert chunk is not None
                self._usage = self._plan.usage()
                chunk.usage.CopyFrom(self._usage)
                self._leave_engine()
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


def _deliver(requested: asyncio.Future[Chunk], chunk: Chunk) -> None:
    if not requested.cancelled():
        requested.set_result(chunk)


def _for_a_future(error: BaseException) -> Exception:
    """Wraps an unexpected error: a future cannot hold StopIteration, and a Rust library's
    panic is a BaseException, which the callers would not catch.
    """
    if isinstance(error, TokenwireError):
        return error
    failure = RuntimeError("a chunk could not be made")
    failure.__cause__ = error
    return failure
