"""Keeps large inputs off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from enum import Enum
from typing import TypeVar

from tokenwire.errors import TokenwireError
from tokenwire_server import work
from tokenwire_server.intake.memory.leases import Lease
from tokenwire_server.intake.memory.queue import Slots
from tokenwire_server.pacing import pacer

_Result = TypeVar("_Result")

_SMALL = 4 << 10  # Bytes. For less, handing the work to a thread costs as much as doing it.
_HUGE = 1 << 20
_LOOP_IS_GONE = 60  # Seconds. A thread that waited for ever would keep the process from ending.
LARGE_REQUEST = 4 << 20


class Pool(Enum):
    """Each has threads of its own, so that one kind of slow work never holds up another kind."""

    ORDINARY = "tokenize", 8
    HUGE = "tokenize-huge", 2
    SLOW_PER_BYTE = "tokenize-slow", 4
    """For a grammar, or a template with very many messages."""
    IMAGES = "images", 8
    AUDIO = "audio", 4


def pool_for(size: int) -> Pool | None:
    """None if the work is so small that it stays on the event loop."""
    return None if size < _SMALL else Pool.HUGE if size > _HUGE else Pool.ORDINARY


async def parse_in_turn(size: int, parse: Callable[[], _Result]) -> _Result:
    """A parser holds Python's lock in any thread, so the loop rests after a large request."""
    if size <= LARGE_REQUEST:
        return parse()
    await pacer().until_rested()
    try:
        return parse()
    finally:
        pacer().rest()


class Threads:
    def __init__(self) -> None:
        self._pools = {pool: ThreadPoolExecutor(pool.value[1], pool.value[0]) for pool in Pool}
        self._slots = {pool: Slots(pool.value[1]) for pool in Pool}

    async def run(
        self,
        pool: Pool | None,
        task: Callable[[], _Result],
        lease: Lease,
        cost: int = 0,
        credit: int = 0,
        *,
        is_repeatable: bool = True,
    ) -> _Result:
        """Adds to the lease the task's `cost`, and `credit` for what it will `work.charge`.

        A thread never waits for memory. If the task charges more than there is room for, it gives
        up its thread and its memory, waits for more, and is run again from its start.
        """
        if pool is None:
            await lease.add(cost + credit)
            return task()
        before, wanted = lease.size, 0
        while True:
            await lease.raise_to(before + cost + credit, wanted, thread_of=self._slots[pool])
            running = work.Work(lease.size - before - cost, _reserver(lease))
            (context := Context()).run(work.current.set, running)
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._pools[pool], context.run, task)
            except TokenwireError:
                if not (running.lacks and is_repeatable):
                    raise
                credit = lease.size - before - cost + running.lacks
                wanted = before + cost + 2 * credit
                lease.lower_to(before)
            finally:
                running.is_abandoned = True
                lease.give_back_thread(self._slots[pool])

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)


def _reserver(lease: Lease) -> Callable[[int], None]:
    """Lets a thread add to a lease, which only the event loop may do."""
    loop = asyncio.get_running_loop()

    async def add(size: int) -> None:
        lease.add_now(size)

    return lambda size: asyncio.run_coroutine_threadsafe(add(size), loop).result(_LOOP_IS_GONE)
