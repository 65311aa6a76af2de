"""Whether the server is ready, and the calls that are open."""

import asyncio
import logging
import time
from collections.abc import Sized
from contextlib import suppress
from enum import Enum

from tokenwire.errors import TokenwireError, UnavailableError
from tokenwire_server.intake.workers import Count, WorkerGroup
from tokenwire_server.service.state.engine_state import Flow
from tokenwire_server.service.state.gate import Gate
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.tasks import Task

log = logging.getLogger(__name__)

# A long prompt looks like a stall for a while, so giving up takes much longer than turning unready.
_STALLS_UNTIL_DEAD = 10
# The first request compiles kernels, in ways that an engine cannot always report as progress.
_STALLS_ADDED_FOR_FIRST_TOKEN = 9


class State(Enum):
    LOADING = "the model is still loading"
    READY = "ready"
    STALLED = "the engine is not making progress"
    INCOMPLETE = "an update of the weights has failed"
    LEAVING = "the server is about to shut down"
    DRAINING = "the server is shutting down"
    DEAD = "the engine has failed"


# A stall may be no more than a kernel being compiled, so calls that still arrive are queued.
_TAKING_CALLS = (State.READY, State.LEAVING, State.STALLED, State.INCOMPLETE)


class Lifecycle:
    def __init__(self, gate: Gate, workers: WorkerGroup, unsent_replies: Sized) -> None:
        self._gate = gate
        self._unsent_replies = unsent_replies
        # All workers judge the engine by the same counts, so that they are ready or not together.
        self._progress = workers.shared_count(Count.ENGINE_PROGRESS)
        self._steps_read = workers.shared_count(Count.STEPS_READ)
        self._waiting = workers.shared_count(Count.WAITING_FOR_ENGINE)
        self.state = State.LOADING
        self.calls: set[OpenCall] = set()
        self.steps = 0
        """How many engine steps have been read. While it rises, the engine is not stalled."""
        self._changed = asyncio.Event()

    def enter(self, state: State) -> None:
        self.state = state
        self._changed.set()
        self._changed = asyncio.Event()

    @property
    def takes_calls(self) -> bool:
        return self.state in _TAKING_CALLS

    def follow_gate(self) -> None:
        """The server is unready for as long as its gate refuses generations."""
        if self._gate.state.failure and self.state in (State.READY, State.STALLED):
            self.enter(State.INCOMPLETE)
        elif not self._gate.state.failure and self.state is State.INCOMPLETE:
            self.enter(State.READY)

    async def change_from(self, state: State) -> None:
        while self.state is state:
            await self._changed.wait()

    async def drain(self, delay: float, grace: float) -> None:
        """Turns unready, takes calls for `delay` more seconds, and gives the open ones `grace`."""
        if self.state is State.READY and delay:
            self.enter(State.LEAVING)
            await asyncio.sleep(delay)
        self.enter(State.DRAINING)
        for call in self.calls:  # A batch's queue could outlast any grace, so it is handed back.
            if call.caller.memory.waits_when_full and call.queue_wait.is_waiting:
                call.queue_wait.interrupt(UnavailableError(self.state.value))
        await until_empty(self.calls, self._unsent_replies, seconds=grace)
        await self.fail_calls()

    async def fail_calls(self) -> None:
        for call in list(self.calls):
            for wait in (call.queue_wait, call.engine_wait):
                wait.interrupt(UnavailableError(self.state.value))
        await until_empty(self.calls, seconds=1)

    async def watch(self, task: Task, stall_timeout: float) -> None:
        """Returns once the engine is dead, or stalled for good. With no engine, it never does."""
        if not (engine := task.engine):
            return await asyncio.Future()
        steps, since = -1, time.monotonic()
        probe: asyncio.Task[None] | None = None
        try:
            while not engine.is_dead:
                await asyncio.sleep(min(0.25, stall_timeout / 4))
                now = time.monotonic()
                self._progress.local = self.steps + engine.heartbeat
                self._steps_read.local = self.steps
                self._waiting.local = any(call.engine_wait.is_waiting for call in self.calls)
                pending = self.state is State.STALLED or self._waiting.total
                is_frozen = self._gate.state.flow is Flow.FROZEN
                if self._progress.total != steps or not pending or is_frozen:
                    steps, since = self._progress.total, now
                    if not self._steps_read.total:
                        since += stall_timeout * _STALLS_ADDED_FOR_FIRST_TOKEN
                    if self.state is State.STALLED:
                        log.info("The engine is making progress again")
                        self.enter(State.READY)
                elif now - since > stall_timeout * _STALLS_UNTIL_DEAD:
                    break
                elif now - since > stall_timeout and self.state is State.READY:
                    log.warning("The engine has made no progress for %.0f s", now - since)
                    self.enter(State.STALLED)
                    # An unready server gets no calls, so it needs one of its own to see a recovery.
                    probe = asyncio.create_task(self._probe(task))
        finally:
            if probe:
                probe.cancel()

    async def _probe(self, task: Task) -> None:
        with suppress(TokenwireError):
            has_answered = await task.probe()
            self.steps += has_answered


async def until_empty(*groups: Sized, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(map(len, groups)) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
