"""The chunks that a stream's reader has not come for, and the round that watches all streams."""

import asyncio
import time
from collections import deque
from collections.abc import Collection
from typing import Generic, Protocol

from tokenwire.errors import AbortedError
from tokenwire_server.service.generation.plan import Chunk

CLIENT_TIMEOUT = 60.0
MAX_BYTES = 128 << 20
_ROUND_SECONDS = 0.25


class Backlog(Generic[Chunk]):
    def __init__(self, timeout: float) -> None:
        self.chunks: deque[tuple[Chunk, int]] = deque()
        self.size = 0
        """An estimate, in bytes of memory."""
        self.unmade = 0
        """The same for the engine's steps that are not chunks yet."""
        self.away_since: float | None = None
        """When the reader was first seen not to be waiting for a chunk."""
        self._timeout = timeout

    @property
    def is_full(self) -> bool:
        return self.size + self.unmade > MAX_BYTES

    def add(self, chunk: Chunk) -> None:
        self.chunks.append((chunk, size := 1024 + 6 * chunk.ByteSize()))
        self.size += size

    def take(self) -> Chunk:
        chunk, size = self.chunks.popleft()
        self.size -= size
        return chunk

    def clear(self) -> None:
        self.chunks.clear()
        self.size = 0

    def failure(self, now: float) -> AbortedError | None:
        """Call it while the reader is away. Says why it is to be cut off, if it is."""
        self.away_since = self.away_since or now
        if now - self.away_since > self._timeout:
            return AbortedError(
                f"the reply was cut off, as its reader took nothing for {self._timeout:g} seconds "
                "(--client-timeout)"
            )
        if self.is_full:
            return AbortedError(
                f"the reply was cut off, as its reader fell {MAX_BYTES >> 20} MiB behind",
                numbers={"limit": MAX_BYTES},
            )
        return None


class Watched(Protocol):
    def look_after(self, now: float) -> None: ...


class Rounds:
    """One timer for all generations, so that a token costs nothing more."""

    def __init__(self, watched: Collection[Watched]) -> None:
        self._watched = watched
        self._is_running = False

    def start(self) -> None:
        if not self._is_running:
            self._is_running = True
            asyncio.get_running_loop().call_later(_ROUND_SECONDS, self._run)

    def _run(self) -> None:
        self._is_running = False
        if self._watched:
            self.start()
        now = time.monotonic()
        for own in list(self._watched):
            own.look_after(now)
