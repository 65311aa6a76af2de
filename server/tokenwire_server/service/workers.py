"""Keeps large inputs off the event loop."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenwire.errors import OverloadedError

_Result = TypeVar("_Result")

_SMALL = 4 << 10  # Below this, the hop to a thread costs about as much as the work.
_HUGE = 256 << 10
_MAX_WAITING_BYTES = 256 << 20


class Workers:
    """Huge inputs take turns on a thread of their own, so they never hold up ordinary ones."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(max(2, min(8, os.cpu_count() or 2)), "tokenize")
        self._huge = ThreadPoolExecutor(1, "tokenize-huge")
        self._waiting = {self._ordinary: 0, self._huge: 0}

    async def run(self, size: int, work: Callable[[], _Result], slow: bool = False) -> _Result:
        """`size` is the input's, in bytes. `slow` work leaves the loop whatever its size."""
        if size < _SMALL and not slow:
            return work()
        pool = self._huge if size > _HUGE else self._ordinary
        if self._waiting[pool] + size > _MAX_WAITING_BYTES:
            raise OverloadedError("too much text is waiting to be tokenized", retry_after=1)
        self._waiting[pool] += size
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._waiting[pool] -= size

    def close(self) -> None:
        for pool in self._waiting:
            pool.shutdown(wait=False, cancel_futures=True)
