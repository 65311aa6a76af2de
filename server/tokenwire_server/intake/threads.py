"""Keeps large inputs off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from enum import Enum
from typing import TypeVar

from tokenwire_server import work
from tokenwire_server.intake.budget import MAX_WAIT_SECONDS, Reservation

_Result = TypeVar("_Result")

_SMALL = 4 << 10  # Bytes. For less, handing the work to a thread costs as much as doing it.
_HUGE = 1 << 20


class Pool(Enum):
    """Each has threads of its own, so that one kind of slow work never holds up another kind."""

    ORDINARY = "tokenize", 8
    HUGE = "tokenize-huge", 2
    SLOW_PER_BYTE = "tokenize-intricate", 4
    """A grammar, or a template with very many messages: slow out of proportion to its size."""
    IMAGES = "images", 8


def pool_for(size: int) -> Pool | None:
    """None if the work is so small that it stays on the event loop."""
    return None if size < _SMALL else Pool.HUGE if size > _HUGE else Pool.ORDINARY


class Threads:
    def __init__(self) -> None:
        self._pools = {lane: ThreadPoolExecutor(lane.value[1], lane.value[0]) for lane in Pool}
        self._turns = {lane: asyncio.Semaphore(lane.value[1]) for lane in Pool}

    async def run(
        self,
        lane: Pool | None,
        task: Callable[[], _Result],
        memory: Reservation,
        cost: int = 0,
        credit: int = 0,
    ) -> _Result:
        """Reserves `cost` for the task, and `credit` that it may charge before it needs more.

        That waits for a thread, or calls in the queue would hold what the running ones need.
        """
        size = memory.size + cost + credit
        if lane is None:
            await memory.raise_to(size)
            return task()
        if size > memory.budget.largest:
            raise memory.refusal(size)
        # The calls that have the threads may be waiting for the very memory that this one holds.
        if self._turns[lane].locked() and memory.is_in_the_way:
            raise memory.refusal(size)
        with memory.while_queued():
            await self._turns[lane].acquire()
        try:
            await memory.raise_to(size)
            return await self._run_on(self._pools[lane], task, memory, credit)
        finally:
            self._turns[lane].release()

    async def _run_on(
        self,
        pool: ThreadPoolExecutor,
        task: Callable[[], _Result],
        memory: Reservation,
        credit: int,
    ) -> _Result:
        loop, context = asyncio.get_running_loop(), Context()

        def reserve(size: int) -> None:
            asyncio.run_coroutine_threadsafe(memory.add(size), loop).result(2 * MAX_WAIT_SECONDS)

        context.run(work.current.set, own := work.Work(credit, reserve))
        try:
            return await loop.run_in_executor(pool, context.run, task)
        finally:
            own.is_abandoned = True

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
