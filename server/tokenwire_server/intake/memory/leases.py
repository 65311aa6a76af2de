"""A call's memory, as one lease for each part of its life. Use them only on the event loop."""

import asyncio
import sys

from google.protobuf.message import Message

from tokenwire_server.intake.memory.budget import Budget, Reservation

_UNLIMITED = Budget(sys.maxsize)


class Lease:
    """Sizes are those of this lease alone. What cannot be had raises the caller's error."""

    __slots__ = ("_total", "size")

    def __init__(self, total: Reservation) -> None:
        self._total = total
        self.size = 0

    async def raise_to(self, size: int, wanted: int = 0) -> None:
        """Waits for room. It takes `wanted`, if that is more, as far as one call may have it."""
        total = self._total
        size = max(size, min(wanted, total.budget.largest - total.size + self.size))
        if (more := size - self.size) > 0:
            await total.raise_to(total.size + more)
            self.size += more

    def raise_now(self, size: int, leeway: int = 0) -> None:
        """For memory that is in use already. Up to `leeway` bytes may go without room."""
        total = self._total
        if (more := size - self.size) <= 0:
            return
        if total.try_raise_to(total.size + more):
            self.size = size
        elif more > leeway:
            raise total.refusal(total.size + more)

    async def add(self, more: int) -> None:
        await self.raise_to(self.size + more)

    def add_now(self, more: int) -> None:
        self.raise_now(self.size + more)

    def lower_to(self, size: int) -> None:
        if (less := self.size - size) > 0:
            self.size = size
            self._total.lower_to(max(self._total.size - less, 0))

    def take_over(self, *others: "Lease") -> None:
        """Moves their memory into this lease, so that no other call gets it in between."""
        for other in others:
            self.size, other.size = self.size + other.size, 0

    async def queue_for(self, threads: asyncio.Semaphore, more: int) -> None:
        """Acquires a thread for work that will add `more` bytes, if those can ever be had."""
        await self._total.queue_for(threads, self._total.size + more)


class CallMemory:
    """The transport that brought the call closes it once the reply has been sent."""

    __slots__ = ("_total", "message_size", "preparation", "reply", "request")

    def __init__(self, budget: Budget = _UNLIMITED) -> None:
        self._total = total = Reservation(budget)
        self.request = Lease(total)
        """The call itself, and its request: as bytes, as values, and what is fetched for it."""
        self.preparation = Lease(total)
        """The work on the request, such as rendering and tokenizing, and the results of that."""
        self.reply = Lease(total)
        """A generation's prompts and its unsent output, and at last the reply that is sent."""
        self.message_size: int | None = None
        """The bytes of the latest request, if it arrived as a protobuf message."""

    def size_of(self, request: Message) -> int:
        """Protobuf measures a message by serialising it, which for a large one stalls the loop."""
        return request.ByteSize() if self.message_size is None else self.message_size

    async def begin_reply(self, least: int, expected: int) -> None:
        """Once a generation's prompts are made, trades the memory of that work for the reply's."""
        self.reply.take_over(self.preparation)
        self.reply.lower_to(max(least, expected))
        await self.reply.raise_to(least, expected)

    def only_reply(self) -> Lease:
        """Once the reply is made, all that the call holds is for sending it."""
        self.reply.take_over(self.request, self.preparation)
        return self.reply

    def close(self, *_: object) -> None:
        self._total.close()
