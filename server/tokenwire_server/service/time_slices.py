"""Keeps each pass of the event loop short while many streams have tokens waiting.

grpc.aio accepts one call in every few passes. If each pass served all streams, a busy server would
leave new calls waiting for seconds. A stream never waits for a clock, only for other work.
"""

import asyncio
from collections import deque

_LONG_PASS = 0.008
_STREAMS_PER_PASS = 2


class TimeSlices:
    def __init__(self) -> None:
        self._pass_started = 0.0
        self._waiting: deque[asyncio.Future[None]] = deque()

    def take(self, now: float) -> asyncio.Future[None] | None:
        """Returns what a stream must wait for before it handles its tokens, if anything."""
        if not self._pass_started:
            self._pass_started = now
            asyncio.get_running_loop().call_soon(self._begin_pass)
        if not self._waiting and now - self._pass_started < _LONG_PASS:
            return None
        self._waiting.append(asyncio.get_running_loop().create_future())
        return self._waiting[-1]

    def _begin_pass(self) -> None:
        for _ in range(min(_STREAMS_PER_PASS, len(self._waiting))):
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._begin_pass)
        else:
            self._pass_started = 0.0
