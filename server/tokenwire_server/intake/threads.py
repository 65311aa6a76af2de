"""Keeps large inputs off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from enum import Enum
from typing import TypeVar

from tokenwire_server import work
from tokenwire_server.intake.memory.budget import MAX_WAIT_SECONDS
from tokenwire_server.intake.memory.leases import Lease

_Result = TypeVar("_Result")

_SMALL = 4 << 10  # Bytes. For less, handing the work to a thread costs as much as doing it.
_HUGE = 1 << 20
LARGE_REQUEST = 4 << 20
_parsing_large_request = asyncio.Lock()


class Pool(Enum):
    """Each has threads of its own, so that one kind of slow work never holds up another kind."""

    ORDINARY = "tokenize", 8
    HUGE = "tokenize-huge", 2
    SLOW_PER_BYTE = "tokenize-slow", 4
    """For a grammar, or a template with very many messages."""
    IMAGES = "images", 8


def pool_for(size: int) -> Pool | None:
    """None if the work is so small that it stays on the event loop."""
    return None if size < _SMALL else Pool.HUGE if size > _HUGE else Pool.ORDINARY


async def parse_in_turn(size: int, parse: Callable[[], _Result]) -> _Result:
    """A parser holds Python's lock in any thread, so the loop rests after a large request."""
    if size <= LARGE_REQUEST:
        return parse()
    async with _parsing_large_request:
        try:
            return parse()
        finally:
            await asyncio.sleep(0.05)


class Threads:
    def __init__(self) -> None:
        self._pools = {pool: ThreadPoolExecutor(pool.value[1], pool.value[0]) for pool in Pool}
        self._free = {pool: asyncio.Semaphore(pool.value[1]) for pool in Pool}

    async def run(
        self,
        pool: Pool | None,
        task: Callable[[], _Result],
        lease: Lease,
        cost: int = 0,
        credit: int = 0,
    ) -> _Result:
        """Adds to the lease the task's `cost`, and `credit` for what it will `work.charge`.

        The memory is taken only after a thread, so that queued calls cannot starve running ones.
        """
        if pool is None:
            await lease.add(cost + credit)
            return task()
        loop, context = asyncio.get_running_loop(), Context()

        def reserve(size: int) -> None:
            asyncio.run_coroutine_threadsafe(lease.add(size), loop).result(2 * MAX_WAIT_SECONDS)

        context.run(work.current.set, running := work.Work(credit, reserve))
        await lease.queue_for(self._free[pool], cost + credit)
        try:
            await lease.add(cost + credit)
            return await loop.run_in_executor(self._pools[pool], context.run, task)
        finally:
            running.is_abandoned = True
            self._free[pool].release()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
