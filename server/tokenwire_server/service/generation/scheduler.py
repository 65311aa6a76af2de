"""Decides which streams get their next chunk in each pass of the event loop.

A stream never waits for a clock, only for other streams, and the tokens that arrive meanwhile join
its next chunk.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable

# How many streams are served in one pass of the loop. The first pass takes a typical engine step's
# worth. If more are waiting the server is behind, and later passes are kept short: grpc.aio needs
# several passes to accept each new call.
_FIRST_PASS = 128
_LATER_PASSES = 4
_LONGEST_PASS = 0.02  # Seconds. A chunk with logprobs takes a hundred times as long as one without.


class ChunkScheduler:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._is_scheduled = False

    def enqueue(self, serve: Callable[[], None]) -> None:
        """Calls `serve` after those that were enqueued before it. It must not raise."""
        self._waiting.append(serve)
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._run_pass, _FIRST_PASS)

    def _run_pass(self, limit: int) -> None:
        deadline = time.monotonic() + _LONGEST_PASS
        for _ in range(min(limit, len(self._waiting))):
            self._waiting.popleft()()
            if time.monotonic() > deadline:
                break
        if self._waiting:
            asyncio.get_running_loop().call_soon(self._run_pass, _LATER_PASSES)
        else:
            self._is_scheduled = False
