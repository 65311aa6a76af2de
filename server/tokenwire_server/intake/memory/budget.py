"""One budget for the memory of all calls in flight. Use it only on the event loop.

A call reserves an estimate before it does the work. Whatever fits goes ahead, so a large call that
waits holds nobody up, and the last part of the budget is kept for smaller calls.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from tokenwire.errors import OverloadedError, TokenwireError, TooLargeError
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.telemetry.metrics import HttpMetrics

DEFAULT_MIB = 1024
MAX_WAIT_SECONDS = 30.0
_SMALL, _MEDIUM = 1 << 20, 32 << 20


class Budget:
    def __init__(
        self, capacity: int = DEFAULT_MIB << 20, workers: WorkerGroup = SINGLE_WORKER
    ) -> None:
        self.capacity = capacity
        self.largest = capacity // 8 * 7
        """The most that one call can have."""
        self.reserved = workers.shared_count(Count.MEMORY)
        self.held_while_waiting = workers.shared_count(Count.MEMORY_OF_WAITING_CALLS)
        self._is_shared = workers.size > 1
        self._next_look: asyncio.TimerHandle | None = None
        self.queued: set[Reservation] = set()
        """Calls that wait for a thread, which a call that waits for memory may be holding."""
        self.waiting: dict[Reservation, tuple[int, asyncio.Future[None]]] = {}

    @property
    def used(self) -> int:
        return self.reserved.total

    def report_to(self, metrics: HttpMetrics) -> None:
        metrics.gauge(
            "memory_reserved_bytes", "Reserved by open calls.", lambda: self.reserved.local
        )
        metrics.gauge("memory_budget_bytes", "The most that they may.", lambda: self.capacity)
        metrics.gauge("memory_waiting_calls", "Calls that wait for it.", lambda: len(self.waiting))

    def ceiling(self, size: int) -> int:
        """How much of the budget may be in use once a call of this size is in."""
        if size <= _SMALL:
            return self.capacity
        return self.capacity // 32 * 31 if size <= _MEDIUM else self.largest

    def would_block(self, newcomer: "Reservation", wanted: int) -> bool:
        """Whether some call could never get its memory, were this one to wait as well.

        Those that wait keep what they have. All of them must be able to go on, one at a time.
        """
        sizes = {call: size for call, (size, _) in self.waiting.items()} | {newcomer: wanted}
        held = sum(call.size for call in {*sizes, *self.queued})
        held += self.held_while_waiting.total - self.held_while_waiting.local
        return any(
            size > call.size and held - call.size + size > min(self.ceiling(size), self.largest)
            for call, size in sizes.items()
        )

    def admit_waiting(self) -> None:
        for reservation, (size, admitted) in self.waiting.items():
            if not admitted.done() and reservation.try_raise_to(size):
                admitted.set_result(None)

    def watch_other_workers(self) -> None:
        """Nothing tells a worker that another has freed memory, so it looks while calls wait."""

        def look() -> None:
            self._next_look = None
            self.admit_waiting()
            self.watch_other_workers()

        if self._is_shared and self.waiting and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(0.02, look)


class Reservation:
    """One call's part of the budget, which is the sum of its leases."""

    __slots__ = ("budget", "is_closed", "size")

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.size = 0
        self.is_closed = False

    def try_raise_to(self, size: int) -> bool:
        budget, more = self.budget, size - self.size
        if more > 0:
            may_ask = size <= budget.largest and not self.is_closed
            if not (may_ask and budget.reserved.try_add(more, budget.ceiling(size))):
                return False
            self.size = size
        return True

    async def raise_to(self, size: int) -> None:
        """Waits for room, unless the wait could never end."""
        if self.try_raise_to(size):
            return
        budget = self.budget
        if self.is_closed or budget.would_block(self, size):
            raise self.refusal(size)
        budget.waiting[self] = size, (admitted := asyncio.get_running_loop().create_future())
        budget.watch_other_workers()
        try:
            with self._shown_as_waiting():
                await asyncio.wait_for(admitted, MAX_WAIT_SECONDS)
        except TimeoutError:
            raise self.refusal(size) from None
        finally:
            del budget.waiting[self]

    async def queue_for(self, threads: asyncio.Semaphore, size: int) -> None:
        """Acquires a thread for work that will need `size`, unless that could never be had."""
        budget = self.budget
        # The calls that have the threads may be waiting for the very memory that this one holds.
        if size > budget.largest or (
            threads.locked() and self.size > _SMALL and budget.would_block(self, self.size)
        ):
            raise self.refusal(size)
        budget.queued.add(self)
        try:
            with self._shown_as_waiting():
                await threads.acquire()
        finally:
            budget.queued.remove(self)

    @contextmanager
    def _shown_as_waiting(self) -> Iterator[None]:
        held, size = self.budget.held_while_waiting, self.size
        held.local += size
        try:
            yield
        finally:
            held.local -= size

    def lower_to(self, size: int) -> None:
        if size < self.size:
            self.budget.reserved.local -= self.size - size
            self.size = size
            if self.budget.waiting:
                self.budget.admit_waiting()

    def close(self) -> None:
        self.is_closed = True
        if waiting := self.budget.waiting.get(self):  # A thread may be waiting on its behalf.
            waiting[1].cancel()
        self.lower_to(0)

    def refusal(self, size: int) -> TokenwireError:
        budget = self.budget
        if size > budget.largest:
            return TooLargeError(
                f"this call needs about {size >> 20} MiB of the server's memory, and "
                f"--memory-budget-mib allows one call {budget.largest >> 20}; split the request, "
                "ask for less detail, or stream the reply",
                numbers={"value": size, "limit": budget.largest},
            )
        return OverloadedError(
            f"the server's memory for calls is in use: this one needs about {size >> 20} MiB, "
            f"and {budget.used >> 20} of {budget.capacity >> 20} are taken",
            numbers={"value": size, "limit": budget.capacity},
            retry_after=1 if size <= _MEDIUM else 5,
        )
