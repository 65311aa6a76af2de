"""One worker's access to the engine, which the leader closes and opens for an admin."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from tokenwire.errors import AbortedError
from tokenwire_server.engines.base import Generator
from tokenwire_server.service.state.gate import Gate
from tokenwire_server.service.state.lifecycle import Lifecycle, State


@dataclass(frozen=True, kw_only=True)
class EngineStatus:
    version: str
    cache_label: str
    """If set, it keeps these weights' prefixes apart in a store that other servers share."""
    pause_reason: str
    """Empty if new generations may start."""
    refusal: str
    """If set, why they are refused in place of being held."""
    is_frozen: bool


class EngineAccess:
    def __init__(self, engine: Generator, gate: Gate, lifecycle: Lifecycle) -> None:
        self.engine = engine
        self._gate = gate
        self._lifecycle = lifecycle
        self.pause_reason = ""

    async def adopt(self, status: EngineStatus) -> None:
        gate, lifecycle = self._gate, self._lifecycle
        if status.version != gate.version:
            gate.change_version(status.version)
        gate.cache_label = status.cache_label
        gate.refusal, lifecycle.is_paused = status.refusal, status.is_frozen
        self.pause_reason = status.pause_reason
        if status.pause_reason:
            gate.close()
        else:
            gate.open()
        if status.refusal and lifecycle.state in (State.READY, State.STALLED):
            lifecycle.enter(State.INCOMPLETE)
        elif not status.refusal and lifecycle.state is State.INCOMPLETE:
            lifecycle.enter(State.READY)

    async def until_submitted(self) -> None:
        """Waits for the jobs that passed the gate before it closed to reach the engine."""
        await _until(lambda: not any(run.is_submitting for run in self._gate.running))

    async def has_jobs(self) -> bool:
        return bool(self.engine.active_jobs)

    async def until_idle(self) -> None:
        await _until(lambda: not self.engine.active_jobs or self.engine.is_dead)

    async def catch_up(self) -> None:
        await self.engine.weights.catch_up()

    async def abort_calls(self) -> None:
        for run in list(self._gate.running):
            run.abort(AbortedError("an admin aborted the running calls"))


async def _until(condition: Callable[[], bool]) -> None:
    while not condition():  # noqa: ASYNC110 (engines have no event for these)
        await asyncio.sleep(0.005)
