"""Holds new generations back during a pause, and knows those that are on the engine."""

import asyncio
import hashlib
from typing import Protocol

from tokenwire.errors import TokenwireError, UnavailableError
from tokenwire_server.service.state.engine_state import EngineState, Flow


class RunningGeneration(Protocol):
    @property
    def is_submitting(self) -> bool:
        """Whether some of its jobs are still on their way to the engine."""

    def note_weights(self, version: str) -> None:
        """The steps that follow are from these weights."""

    def abort(self, failure: TokenwireError) -> None: ...


class Gate:
    def __init__(self) -> None:
        self.state = EngineState()
        self.running: set[RunningGeneration] = set()
        self._changed = asyncio.Event()

    @property
    def is_open(self) -> bool:
        return self.state.flow is Flow.OPEN

    def adopt(self, state: EngineState) -> None:
        """The version changes only while the engine is frozen, so it is told before any step."""
        if state.version != self.state.version:
            for generation in self.running:
                generation.note_weights(state.version)
        self.state = state
        self._changed.set()
        self._changed.clear()

    async def enter(self, generation: RunningGeneration) -> None:
        while not self.is_open:
            if self.state.failure:
                raise UnavailableError(self.state.failure)
            await self._changed.wait()
        self.running.add(generation)

    async def until_thawed(self) -> None:
        """For a running generation that needs another job. A pause may wait for its end."""
        while self.state.flow is Flow.FROZEN:
            await self._changed.wait()

    def salt_for(self, salt: str) -> str:
        """A job's cache salt under the present weights."""
        if not (label := self.state.cache_label):
            return salt
        return hashlib.sha256(f"{label}\0{salt}".encode()).hexdigest()
