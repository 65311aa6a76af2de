"""Holds new generations back during a pause, and knows those that are on the engine."""

import asyncio
import hashlib
from typing import Protocol

from tokenwire.errors import TokenwireError, UnavailableError

FIRST_VERSION = "initial"


class RunningGeneration(Protocol):
    is_submitting: bool
    """Whether some of its jobs are still on their way to the engine."""

    def note_weights(self, version: str) -> None:
        """The steps that follow are from these weights."""

    def abort(self, failure: TokenwireError) -> None: ...


class Gate:
    def __init__(self) -> None:
        self.version = FIRST_VERSION
        self.cache_label = ""
        self.running: set[RunningGeneration] = set()
        self.is_open = True
        self.refusal = ""
        """If set, why new generations are refused in place of being held."""
        self._opened = asyncio.Event()

    def close(self) -> None:
        self.is_open = False
        self._opened.clear()

    def open(self) -> None:
        self.is_open = True
        self._opened.set()

    async def enter(self, generation: RunningGeneration) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        while not self.is_open:
            await self._opened.wait()
        self.running.add(generation)

    def salt_for(self, salt: str) -> str:
        """A job's cache salt under the present weights."""
        if not self.cache_label:
            return salt
        return hashlib.sha256(f"{self.cache_label}\0{salt}".encode()).hexdigest()

    def change_version(self, version: str) -> None:
        """Call it only while the engine is frozen."""
        self.version = version
        for generation in self.running:
            generation.note_weights(version)
