"""A call's memory, as one lease for each part of its life. Use them only on the event loop."""

import sys
from collections.abc import Hashable

from google.protobuf.message import Message

from tokenwire_server.intake.memory.budget import Budget, Reservation, Stage
from tokenwire_server.intake.memory.queue import Slots

_UNLIMITED = Budget(sys.maxsize)


class Lease:
    """Sizes are those of this lease alone. What cannot be had raises the caller's error."""

    __slots__ = ("_total", "size")

    def __init__(self, total: Reservation) -> None:
        self._total = total
        self.size = 0

    async def raise_to(self, size: int, wanted: int = 0, thread_of: Slots | None = None) -> None:
        """Waits for room. It takes `wanted`, if that is more, as far as one call may have it.

        With `thread_of`, it takes one of those slots too, until `give_back_thread`.
        """
        total = self._total
        size = max(size, self.size, min(wanted, total.budget.largest - total.size + self.size))
        if (more := size - self.size) or thread_of:
            await total.add(more, thread_of)
            self.size += more

    def raise_now(self, size: int, leeway: int = 0) -> None:
        """For memory that is in use already. Up to `leeway` bytes may go without room."""
        if (more := size - self.size) <= 0:
            return
        if self._total.try_add(more):
            self.size = size
        elif more > leeway:
            raise self._total.refusal(more)

    async def add(self, more: int) -> None:
        await self.raise_to(self.size + more)

    def add_now(self, more: int) -> None:
        self.raise_now(self.size + more)

    def lower_to(self, size: int) -> None:
        if (less := self.size - size) > 0:
            self.size = size
            self._total.give_back(less)

    def give_back_thread(self, threads: Slots) -> None:
        self._total.give_back(0, threads)

    def take_over(self, *others: "Lease") -> None:
        """Moves their memory into this lease, so that no other call gets it in between."""
        for other in others:
            self.size, other.size = self.size + other.size, 0


class CallMemory:
    """The transport that brought the call closes it once the reply has been sent."""

    __slots__ = ("_total", "message_size", "preparation", "reply", "request")

    def __init__(self, budget: Budget = _UNLIMITED, waits_when_full: bool = False) -> None:
        """`waits_when_full`: a full queue does not refuse it, as its stream bounds such calls."""
        self._total = total = Reservation(budget, waits_when_full)
        self.request = Lease(total)
        """The call itself, and its request: as bytes, as values, and what is fetched for it."""
        self.preparation = Lease(total)
        """The work on the request, such as rendering and tokenizing, and the results of that."""
        self.reply = Lease(total)
        """A generation's prompts and its unsent output, and at last the reply that is sent."""
        self.message_size: int | None = None
        """The bytes of the latest request, if it arrived as a protobuf message."""

    @property
    def waits_when_full(self) -> bool:
        return self._total.waits_when_full

    @property
    def team(self) -> Hashable:
        return self._total.team

    @property
    def has_begun_reply(self) -> bool:
        """Until then, nothing of the call has reached the engine."""
        return self._total.is_replying

    def size_of(self, request: Message) -> int:
        """Protobuf measures a message by serialising it, which for a large one stalls the loop."""
        return request.ByteSize() if self.message_size is None else self.message_size

    async def take_places(self, places: Slots, count: int, priority: int) -> None:
        """Waits for places on the engine. The priority also holds for the call's later waits."""
        total, turns = self._total, self._total.budget.turns
        total.priority, total.turn = priority, turns.take(total.team, count)
        served = None
        try:
            await total.add(0, places, count)
            served = total.turn
        finally:
            turns.leave(total.team, served)

    def belongs_to(self, team: Hashable) -> None:
        """While calls wait, their teams take turns."""
        self._total.team = team

    def for_another_wait(self) -> "CallMemory":
        """For a running call to queue with again. It holds nothing, and starts at the back."""
        other = CallMemory(self._total.budget, waits_when_full=True)
        other.belongs_to(self._total.team)
        return other

    def give_back_places(self, places: Slots, count: int) -> None:
        self._total.give_back(0, places, count)

    def begin_prompts(self) -> None:
        """From here to `begin_reply`, the call leaves room for the generations that run."""
        self._total.enter(Stage.STARTING_GENERATION)

    async def begin_reply(self, prompts: int, least: int, expected: int) -> None:
        """Once a generation's prompts are made, trades the memory of that work for the reply's."""
        self.reply.take_over(self.preparation)
        self.reply.lower_to(expected if expected <= self.reply.size else prompts)
        await self.reply.raise_to(least, expected)
        self._total.enter(Stage.REPLYING)

    def only_reply(self) -> Lease:
        """Once the reply is made, all that the call holds is for sending it."""
        self._total.enter(Stage.REPLYING)
        self.reply.take_over(self.request, self.preparation)
        return self.reply

    def close(self, *_: object) -> None:
        self._total.close()
