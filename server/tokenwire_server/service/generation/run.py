"""A plan's choices on the engine: submits their jobs, and reads their steps as deltas."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from tokenwire.errors import InternalError, TokenwireError
from tokenwire_server.chat.job import Job, Step
from tokenwire_server.engines.base import Abort, NewWeights, Outbox
from tokenwire_server.output.choice import Choice
from tokenwire_server.output.reply import Delta
from tokenwire_server.service.generation.plan import Plan
from tokenwire_server.service.state.admission import Places
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.state.shared import SharedState


@dataclass(slots=True)
class RunningJob:
    choice: Choice
    outbox: Outbox
    abort: Abort
    weights_version: str
    """Of the steps that are read next."""
    last_step_at: float = 0.0


def _nobody_reads() -> None:
    pass


class EngineRun:
    """Leaving the `with` block aborts the jobs that still run, and counts the call's tokens."""

    def __init__(self, plan: Plan, call: OpenCall, places: Places, shared: SharedState) -> None:
        self._plan = plan
        self._call = call
        self._places = places
        self._shared = shared
        self._jobs: dict[int, RunningJob] = {}
        self.ready: deque[int] = deque()
        """The choices that have unread reports, longest waiting first."""
        self._submissions = 0
        self._on_ready: Callable[[], None] = _nobody_reads
        self._unsubmitted = deque(plan.choices)
        self._submitting_rest: asyncio.Task[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._shared.gate.running.discard(self)
        self.stop()
        self._on_ready = _nobody_reads  # A cycle would keep the call's memory until a collection.
        usage, tokens = self._plan.usage(), self._shared.metrics.tokens
        tokens["prompt"] += usage.prompt_tokens
        tokens["cached"] += usage.cached_tokens
        tokens["completion"] += usage.completion_tokens
        tokens["unknown"] += sum(choice.unknown_tokens for choice in self._plan.choices)
        self._call.fields["prompt_tokens"] = usage.prompt_tokens
        self._call.fields["completion_tokens"] = usage.completion_tokens

    @property
    def is_submitting(self) -> bool:
        return self._submissions > 0

    @property
    def has_jobs(self) -> bool:
        return bool(self._jobs or self._unsubmitted)

    @property
    def unread_reports(self) -> int:
        return sum(len(job.outbox.unread) for job in self._jobs.values()) if self.ready else 0

    async def start(self, count: int, on_ready: Callable[[], None]) -> None:
        """Submits `count` choices, which have places. The others follow as they get theirs.

        `on_ready` is called whenever a choice is added to `ready`.
        """
        self._on_ready = on_ready
        with self._call.engine_wait:
            await self._submit(count)
        if self._unsubmitted:
            self._submitting_rest = asyncio.create_task(self._submit_rest())

    def _on_report(self, index: int) -> None:
        self.ready.append(index)
        self._on_ready()

    def _new_outbox(self, choice: Choice) -> Outbox:
        return Outbox(partial(self._on_report, choice.index), self._plan.sampling.stream_interval)

    async def _submit_rest(self) -> None:
        try:
            while self._unsubmitted:
                await asyncio.sleep(0)
                await self._submit(await self._places.take(self._plan.request.priority))
        except Exception as error:
            self.abort(self._call.public(error))

    async def _submit(self, count: int) -> None:
        """Waits out any pause."""
        plan, gate = self._plan, self._shared.gate
        await gate.enter(self)
        self._places.note_submitted()
        self._submissions += 1
        try:
            for _ in range(count):
                choice = self._unsubmitted[0]
                outbox = self._new_outbox(choice)
                abort = await plan.engine.start(self._salted(choice.job), outbox)
                self._jobs[choice.index] = RunningJob(choice, outbox, abort, gate.state.version)
                self._unsubmitted.popleft()
                if plan.transfer and choice.job.kv_transfer:
                    plan.transfer.is_with_engine = True
                if outbox.unread:  # A report that came before this line may have been passed over.
                    self._on_report(choice.index)
        finally:
            self._submissions -= 1

    def _salted(self, job: Job) -> Job:
        salt = self._shared.gate.salt_for(job.cache_salt)
        return job if salt == job.cache_salt else replace(job, cache_salt=salt)

    def _replace_job(self, running: RunningJob, job: Job) -> None:
        """The choice keeps its place in the queue. What the old job had left unread is dropped."""

        async def submit() -> None:
            await (gate := self._shared.gate).until_thawed()
            running.weights_version = gate.state.version
            self._submissions += 1
            try:
                running.abort = await self._plan.engine.start(self._salted(job), running.outbox)
            except Exception as error:
                running.outbox.put(error)
            finally:
                self._submissions -= 1

        def abort() -> None:
            task.cancel()

        running.abort()
        running.outbox, running.abort = self._new_outbox(running.choice), abort
        task = asyncio.create_task(submit())

    def read(self) -> tuple[Delta, RunningJob] | None:
        """Takes one report of the first choice in `ready`. Only a step gives a delta."""
        index = self.ready.popleft()
        if not (job := self._jobs.get(index)) or not job.outbox.unread:
            return None
        report = job.outbox.unread.pop(0)
        if job.outbox.unread:
            self.ready.append(index)
        if not isinstance(report, Step):
            if not isinstance(report, NewWeights):
                raise report or InternalError("the engine ended the sequence without finishing it")
            job.weights_version = report.version
            return None
        self.count_step(job, len(report.token_ids))
        delta = job.choice.feed(report)
        if delta.finish:
            self._jobs.pop(index).abort()
            self._places.release_one()
            if not self.has_jobs:
                self.ready.clear()
            elif not (self._jobs or self.is_submitting):  # A pause need not wait for the rest.
                self._shared.gate.running.discard(self)
        elif next_job := job.choice.next_job:
            job.choice.next_job = None
            self._replace_job(job, next_job)
        return delta, job

    def count_step(self, job: RunningJob, tokens: int) -> None:
        shared, now = self._shared, time.monotonic()
        shared.lifecycle.steps += 1
        if job.last_step_at:
            shared.metrics.between_tokens.observe((now - job.last_step_at) / tokens)
        else:
            self._places.note_first_token()
            shared.metrics.first_token.observe(now - self._call.started)
        job.last_step_at = now

    def note_weights(self, version: str) -> None:
        for job in self._jobs.values():
            job.outbox.put(NewWeights(version))

    def abort(self, failure: TokenwireError) -> None:
        """Ends the jobs at once. A slow reader gets the parts in its backlog, then the failure."""
        if self.has_jobs:
            self._call.engine_wait.interrupt(failure)
            self.stop()

    def stop(self) -> None:
        """Frees the engine and the queue, which need not wait for the reader."""
        if self._submitting_rest:
            self._submitting_rest.cancel()
        self._unsubmitted.clear()
        while self._jobs:
            _, job = self._jobs.popitem()
            job.outbox.stop_offering()
            job.abort()
        self.ready.clear()
        self._places.release()
