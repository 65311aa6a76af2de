"""The parts of a reply that its reader has not taken, and the timer that watches all readers."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Generic

from tokenwire.errors import AbortedError
from tokenwire_server.intake.memory import costs
from tokenwire_server.service.reply_parts import Chunk, ReplyPart

MAX_BYTES = 128 << 20
_CHECK_SECONDS = 0.25


class Backlog(Generic[Chunk]):
    def __init__(self, timeout: float) -> None:
        self.parts: deque[tuple[ReplyPart[Chunk], int]] = deque()
        self.unread_size = 0
        """The estimated memory of the engine's steps that are not parts yet."""
        self._parts_size = 0
        self._blocked_since: float | None = None
        self._timeout = timeout

    @property
    def size(self) -> int:
        return self._parts_size + self.unread_size

    @property
    def is_full(self) -> bool:
        return self.size > MAX_BYTES

    def add(self, part: ReplyPart[Chunk], is_sent_next: bool) -> None:
        """A part that is sent next does not wait here, so it is not measured."""
        size = 0 if is_sent_next else costs.unsent_part(part.events, part.details)
        self.parts.append((part, size))
        self._parts_size += size

    def take(self) -> ReplyPart[Chunk]:
        part, size = self.parts.popleft()
        self._parts_size -= size
        self._blocked_since = None
        return part

    def clear(self) -> None:
        self.parts.clear()
        self._parts_size = 0

    def check_blocked_reader(self, now: float) -> None:
        """Call it while the reader holds up a write. It raises if the reader is to be cut off."""
        self._blocked_since = self._blocked_since or now
        if now - self._blocked_since > self._timeout:
            raise AbortedError(
                f"the reply was cut off, as its reader took nothing for {self._timeout:g} seconds "
                "(--client-timeout)"
            )
        if self.is_full:
            raise AbortedError(
                f"the reply was cut off, as its reader fell {MAX_BYTES >> 20} MiB behind",
                numbers={"limit": MAX_BYTES},
            )


class SlowReaderMonitor:
    """One timer for all generations, so that a token costs nothing more."""

    def __init__(self) -> None:
        self._checks: set[Callable[[float], None]] = set()
        self._is_running = False

    @contextmanager
    def running(self, check: Callable[[float], None]) -> Iterator[None]:
        """Calls `check` with the time, a few times a second."""
        self._checks.add(check)
        self._schedule()
        try:
            yield
        finally:
            self._checks.remove(check)

    def _schedule(self) -> None:
        if self._checks and not self._is_running:
            self._is_running = True
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check_all)

    def _check_all(self) -> None:
        self._is_running = False
        self._schedule()
        now = time.monotonic()
        for check in list(self._checks):
            check(now)
