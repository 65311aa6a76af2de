"""One worker's access to the engine, which the leader closes and opens for an admin."""

import asyncio
from collections.abc import Callable

from tokenwire.errors import AbortedError
from tokenwire_server.engines.base import Generator
from tokenwire_server.service.state.engine_state import EngineState
from tokenwire_server.service.state.gate import Gate
from tokenwire_server.service.state.lifecycle import Lifecycle


class EngineAccess:
    def __init__(self, engine: Generator, gate: Gate, lifecycle: Lifecycle) -> None:
        self.engine = engine
        self._gate = gate
        self._lifecycle = lifecycle

    @property
    def state(self) -> EngineState:
        return self._gate.state

    async def adopt(self, state: EngineState) -> None:
        self._gate.adopt(state)
        self._lifecycle.follow_gate()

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
