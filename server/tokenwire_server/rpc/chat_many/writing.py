"""Gathers the events of a stream's calls, and sends all that are ready in one message."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable

from tokenwire.v1.chat_pb2 import ChatEvent, ChatManyResponse
from tokenwire.wire.constants import SHARED_MESSAGE_BYTES
from tokenwire_server.intake.memory.leases import CallMemory

_FRAMING = 288  # Bytes for an event's own fields, of which the longest is its request id.


class _Unsent:
    def __init__(self) -> None:
        self.message = ChatManyResponse()
        self.add_event = self.message.events.add
        self.size = 0
        self.ended: list[CallMemory] = []


class EventWriter:
    def __init__(self) -> None:
        self.size = 0
        """At least the bytes of the events that are not being sent yet."""
        self._unsent: deque[_Unsent] = deque()
        self._has_news = asyncio.Event()
        self._has_sent = asyncio.Event()
        self._is_finished = False

    @property
    def is_behind(self) -> bool:
        return self.size > SHARED_MESSAGE_BYTES

    async def until_below(self, size: int = SHARED_MESSAGE_BYTES) -> None:
        """Returns once a message has gone, if more waits. So each waiter gets a turn."""
        if self.size > size:
            await self._has_sent.wait()

    def next_message(self, size: int = 0) -> ChatManyResponse:
        return self._room_for(size).message

    def add(self, call_id: int, size: int) -> ChatEvent:
        """Returns an event to fill at once, with at most `size` bytes."""
        event = self._room_for(size + _FRAMING).add_event()
        event.id = call_id
        return event

    def close_when_sent(self, memory: CallMemory) -> None:
        """For the call whose last event was just added. Until then, a drain waits for it."""
        self._unsent[-1].ended.append(memory)

    def finish(self) -> None:
        self._is_finished = True
        self._has_news.set()

    async def send_all(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Returns after `finish`, once all is sent."""
        while self._unsent or not self._is_finished:
            if not self._unsent:
                self._has_news.clear()
                await self._has_news.wait()
                continue
            taken = self._unsent.popleft()
            self.size -= taken.size
            if not self.is_behind:
                self._has_sent.set()
                self._has_sent.clear()
            try:
                await write(taken.message.SerializeToString())
            finally:
                _close(taken)

    def discard(self) -> None:
        while self._unsent:
            _close(self._unsent.pop())

    def _room_for(self, size: int) -> _Unsent:
        unsent = self._unsent
        if not unsent or unsent[-1].size + size > SHARED_MESSAGE_BYTES:
            unsent.append(_Unsent())
            self._has_news.set()
        unsent[-1].size += size
        self.size += size
        return unsent[-1]


def _close(unsent: _Unsent) -> None:
    for memory in unsent.ended:
        memory.close()
