"""One budget for the memory of all open calls. Use it only on the event loop.

A call reserves an estimate before it does the work, and waits in the queue if there is no room.
How much of the budget may be in use once it is in depends on the call:

    3/4    before a generation starts, so that those which run have room to grow
    7/8    after any call of over 32 MiB
    31/32  after any call of over 1 MiB
    all    after a smaller one

A vast reply, such as a trainer's whole batch, holds its memory for minutes. So for a smaller
generation, the 3/4 is of what such replies leave.

A call that waits still holds its request. Those requests may fill half of the budget.
"""

import asyncio
import itertools
from collections.abc import Hashable
from enum import Enum, auto
from functools import partial

from tokenwire.errors import OverloadedError, TokenwireError, TooLargeError
from tokenwire_server.intake.memory.queue import Lack, Queue, Slots, Waiter
from tokenwire_server.intake.memory.turns import Turns
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.telemetry.metrics import HttpMetrics

_SMALL, _MEDIUM = 1 << 20, 32 << 20
_ALWAYS_SLIGHT = 128 << 10
_numbers = itertools.count()


class Stage(Enum):
    WORKING = auto()
    STARTING_GENERATION = auto()
    REPLYING = auto()
    """Its work would be lost if it were refused, so it goes before all others."""


class Budget:
    def __init__(self, capacity: int = 1 << 30, workers: WorkerGroup = SINGLE_WORKER) -> None:
        self.capacity = capacity
        self.largest = capacity // 8 * 7
        """The most that one call can have."""
        self.slight = max(capacity // 2048, _ALWAYS_SLIGHT)
        """A generation of this size is never held back, as a whole batch of them leaves room."""
        self.vast = capacity // 16
        self.held_by_vast_replies = workers.shared_count(Count.MEMORY_OF_VAST_REPLIES)
        self.reserved = workers.shared_count(Count.MEMORY)
        self.held_while_waiting = workers.shared_count(Count.MEMORY_OF_WAITING_CALLS)
        self.queue = Queue(workers.size > 1)
        self.turns = Turns()
        self.replying: set[Reservation] = set()
        """The calls whose replies are being made or sent."""

    @property
    def used(self) -> int:
        return self.reserved.total

    @property
    def is_crowded(self) -> bool:
        """Whether calls that can stay outside the queue should, to leave room for the others."""
        is_queue_long = self.held_while_waiting.total > self.capacity // 4
        return is_queue_long or self.used > self.ceiling_to_start(0, 0)

    def report_to(self, metrics: HttpMetrics) -> None:
        metrics.gauge(
            "memory_reserved_bytes", "Reserved by open calls.", lambda: self.reserved.local
        )
        metrics.gauge("memory_budget_bytes", "The most that they may.", lambda: self.capacity)
        metrics.gauge(
            "memory_waiting_calls", "Calls that wait for it.", lambda: self.queue.waiting_for_memory
        )

    def ceiling(self, size: int) -> int:
        """How much of the budget may be in use once a call of this size is in."""
        if size <= _SMALL:
            return self.capacity
        return self.capacity // 32 * 31 if size <= _MEDIUM else self.largest

    def ceiling_to_start(self, size: int, more: int) -> int:
        """The same for a generation that starts, and has this size once it has taken `more`."""
        apart = self.held_by_vast_replies.total if size <= self.vast else 0
        rest = self.capacity - apart
        return min(apart + min(rest // 4 * 3 + more, rest // 8 * 7), self.ceiling(size))


class Reservation:
    """One call's part of the budget, which is the sum of its leases. One waits at a time."""

    def __init__(self, budget: Budget, waits_when_full: bool = False) -> None:
        self.budget = budget
        self.waits_when_full = waits_when_full
        self.size = 0
        self.priority = 0
        self.team: Hashable = None
        self.turn = budget.turns.now
        """With the priority, it orders the call's waits."""
        self.is_closed = False
        self._stage = Stage.WORKING
        self._number = next(_numbers)
        self._has_waited = False
        self._held = self._held_as_vast = 0

    @property
    def is_replying(self) -> bool:
        return self._stage is Stage.REPLYING

    def enter(self, stage: Stage) -> None:
        self._stage = stage
        if stage is Stage.REPLYING and not self.is_closed:
            self.budget.replying.add(self)
            if self.size > self.budget.vast:
                self._hold_as_vast(self.size)
                self.budget.queue.advance()

    def _hold_as_vast(self, size: int) -> None:
        self.budget.held_by_vast_replies.local += size - self._held_as_vast
        self._held_as_vast = size

    def try_add(self, more: int) -> bool:
        """For memory that cannot wait, so it does not queue."""
        return not self._try_take(more, self.budget.ceiling(self.size + more), None, 0)

    async def add(self, more: int, slots: Slots | None = None, count: int = 1) -> None:
        """Waits until it can have both `more` bytes and `count` of the slots."""
        budget, size = self.budget, self.size + more
        if size > budget.largest or self.is_closed:
            raise self.refusal(more)
        is_starting = self._stage is Stage.STARTING_GENERATION
        is_held_back = is_starting and more > 0 and size > budget.slight
        ceiling = self._ceiling(more, is_held_back)
        if not budget.queue and not self._try_take(more, ceiling, slots, count):
            return
        # Other lines have calls of a similar size, so that none waits for a far larger one.
        line = slots, "held back" if is_held_back else more.bit_length() // 2
        rank = self._stage is not Stage.REPLYING, self.priority, self.turn, self._number
        try_take = partial(self._try_after_waiting, more, is_held_back, slots, count)
        turn = asyncio.get_running_loop().create_future()
        budget.queue.add(waiter := Waiter(rank, line, is_held_back, try_take, turn))
        try:
            budget.queue.advance()
            if not turn.done():
                self._hold_while_waiting(self.size)
                self._check_room_to_wait(more, ceiling)
                budget.queue.advance()  # What it holds may be what an earlier call waits for.
            await turn
        except BaseException:
            self._hold_while_waiting(0)
            budget.queue.discard(waiter)
            if slots and turn.done() and not turn.cancelled() and not turn.exception():
                slots.taken.local -= count  # It was cancelled just as its turn came.
            budget.queue.advance()
            raise
        finally:
            del turn, waiter  # Otherwise a refusal's traceback would keep the request in a cycle.

    def _ceiling(self, more: int, is_held_back: bool) -> int:
        budget, size = self.budget, self.size + more
        return budget.ceiling_to_start(size, more) if is_held_back else budget.ceiling(size)

    def _hold_while_waiting(self, size: int) -> None:
        self.budget.held_while_waiting.local += size - self._held
        self._held = size

    def _try_after_waiting(
        self, more: int, is_held_back: bool, slots: Slots | None, count: int
    ) -> Lack | None:
        ceiling = self._ceiling(more, is_held_back)
        if not (lack := self._try_take(more, ceiling, slots, count)):
            self._hold_while_waiting(0)
        elif more and self.budget.held_while_waiting.total + more > ceiling:
            self._hold_while_waiting(0)
            raise self.refusal(more)  # The room that it needs is held by calls that wait as well.
        return lack

    def _try_take(self, more: int, ceiling: int, slots: Slots | None, count: int) -> Lack | None:
        if slots and not slots.taken.try_add(count, slots.size):
            return Lack.SLOTS
        may_ask = self.size + more <= self.budget.largest and not self.is_closed
        if more and not (may_ask and self.budget.reserved.try_add(more, ceiling)):
            if slots:
                slots.taken.local -= count
            return Lack.MEMORY
        self.size += more
        return None

    def _check_room_to_wait(self, more: int, ceiling: int) -> None:
        """Only a call's first wait can be refused, so that none loses its place later."""
        if self._has_waited or self.waits_when_full or self._stage is Stage.REPLYING:
            return
        self._has_waited = True
        budget, held = self.budget, self.budget.held_while_waiting.total
        is_full = held > budget.capacity // 2 and not budget.turns.has_far_fewer(self.team)
        is_full |= budget.used > budget.capacity // 10 * 9
        if held > self.size and (is_full or held + more > ceiling):
            raise OverloadedError(
                f"the server's queue is full: the calls that wait hold {held >> 20} MiB, and "
                f"{budget.used >> 20} of the {budget.capacity >> 20} for all calls are taken",
                numbers={"value": self.size + more, "limit": budget.capacity},
                retry_after=5,
            )

    def give_back(self, less: int, slots: Slots | None = None, count: int = 1) -> None:
        less = min(less, self.size)
        self.size -= less
        self.budget.reserved.local -= less
        if self._held_as_vast > self.size:
            self._hold_as_vast(self.size)
        if slots:
            slots.taken.local -= count
        if self.budget.queue:
            self.budget.queue.advance()

    def close(self) -> None:
        self.is_closed = True
        self.budget.replying.discard(self)
        self.give_back(self.size)

    def refusal(self, more: int) -> TokenwireError:
        budget, size = self.budget, self.size + more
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
