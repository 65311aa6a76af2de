"""`chat_many`: keeps a bounded number of chats running, and gives their results in order."""

import asyncio
import queue
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
)
from typing import Any

from tokenwire import _calls as calls
from tokenwire._calls import Options, PreparedCall, checked_fields
from tokenwire._loop_thread import LoopThread
from tokenwire._replies import ChatReply
from tokenwire.errors import InvalidRequestError, TokenwireError
from tokenwire.options import ChatItem, ChatOptions

Outcome = ChatReply | TokenwireError
Answer = Callable[[PreparedCall[ChatReply]], Coroutine[Any, Any, ChatReply]]
CONCURRENCY = 1024
"""A server gives its engine at least as many choices at once."""
# Results wait for the earlier ones. This many may, so that one long reply stalls nothing.
_RESULTS_FOR_A_CALL = 16
_MOST_BYTES = 256 << 20


def check_arguments(conversations: object, concurrency: int, options: Options) -> None:
    checked_fields(options, ChatOptions)
    if isinstance(conversations, str | bytes | Mapping):
        raise TypeError(
            f"conversations must be a list of chats, not {type(conversations).__name__}"
        )
    if concurrency < 1:
        raise ValueError(f"concurrency must be 1 or more, not {concurrency}")


class _Slot:
    __slots__ = ("outcome", "size")

    def __init__(self) -> None:
        self.outcome: ChatReply | Exception | None = None
        self.size = 0
        """The bytes of its request, and later those of its reply."""


_Finished = tuple[_Slot, ChatReply | Exception]


class _Window:
    """The chats that have been read and not yet given back. There is no I/O here."""

    def __init__(self, concurrency: int, options: Options) -> None:
        self._concurrency = concurrency
        self._options = options
        self._slots: deque[_Slot] = deque()
        self._running = self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._slots)

    @property
    def is_full(self) -> bool:
        return (
            self._running >= self._concurrency
            or len(self._slots) >= self._concurrency * _RESULTS_FOR_A_CALL
            or self._bytes >= _MOST_BYTES
        )

    def add(self, item: ChatItem) -> tuple[_Slot, PreparedCall[ChatReply]] | None:
        """None if the item is wrong, which is then its result."""
        self._slots.append(slot := _Slot())
        try:
            call = calls.chat_item(calls.chat, item, self._options)
        except InvalidRequestError as error:
            slot.outcome = _without_frames(error)
            return None
        slot.size = call.request.ByteSize()
        self._running += 1
        self._bytes += slot.size
        return slot, call

    def finish(self, slot: _Slot, outcome: ChatReply | Exception) -> None:
        size = outcome.response.ByteSize() if isinstance(outcome, ChatReply) else 0
        self._running -= 1
        self._bytes += size - slot.size
        slot.outcome, slot.size = outcome, size

    def take(self) -> Outcome | None:
        """The next result in order, if it has come."""
        if not self._slots or (outcome := self._slots[0].outcome) is None:
            return None
        self._bytes -= self._slots.popleft().size
        if not isinstance(outcome, ChatReply | TokenwireError):
            raise outcome
        return outcome


def _without_frames(error: TokenwireError) -> TokenwireError:
    """A traceback would keep the request in memory, for as long as the result is kept."""
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link.__context__ = None, None
        link = link.__cause__
    return error


async def _report(
    answer: Answer, slot: _Slot, call: PreparedCall[ChatReply], put: Callable[[_Finished], None]
) -> None:
    try:
        put((slot, await answer(call)))
    except TokenwireError as error:
        put((slot, _without_frames(error)))
    except Exception as error:
        put((slot, error))


def in_order(
    items: Iterable[ChatItem],
    concurrency: int,
    options: Options,
    answer: Answer,
    close: Callable[[], None],
) -> Generator[Outcome, None, None]:
    """`items` is read on the caller's thread. `answer` and `close` run on an event loop's."""
    window, finished = _Window(concurrency, options), queue.SimpleQueue[_Finished]()
    remaining, failure = iter(items), None
    has_more = True
    with LoopThread(at_end=close) as loop:
        while has_more or window:
            while not finished.empty():
                window.finish(*finished.get())
            if (outcome := window.take()) is not None:
                yield outcome
            elif has_more and not window.is_full:
                try:
                    item = next(remaining)
                except Exception as error:
                    has_more, failure = False, error
                else:
                    if started := window.add(item):
                        loop.start(_report, answer, *started, finished.put)
            else:
                window.finish(*finished.get())
    if failure and not isinstance(failure, StopIteration):
        raise failure


async def in_order_async(
    items: Iterable[ChatItem] | AsyncIterable[ChatItem],
    concurrency: int,
    options: Options,
    answer: Answer,
    close: Callable[[], None],
) -> AsyncGenerator[Outcome, None]:
    """The items are read by a task of their own, so a source that waits holds up no result."""
    window, changed, has_room = _Window(concurrency, options), asyncio.Event(), asyncio.Event()
    tasks: set[asyncio.Task[None]] = set()

    def finish(finished: _Finished) -> None:
        window.finish(*finished)
        changed.set()
        has_room.set()

    async def read_all() -> None:
        async for item in _each(items):
            if started := window.add(item):
                tasks.add(task := asyncio.create_task(_report(answer, *started, finish)))
                task.add_done_callback(tasks.discard)
            else:
                changed.set()
            while window.is_full:
                has_room.clear()
                await has_room.wait()

    reading = asyncio.create_task(read_all())
    reading.add_done_callback(lambda _: changed.set())
    try:
        while window or not reading.done():
            if (outcome := window.take()) is not None:
                has_room.set()
                yield outcome
            else:
                changed.clear()
                await changed.wait()
        await reading
    finally:
        for task in (reading, *tasks):
            task.cancel()
        close()


async def _each(items: Iterable[ChatItem] | AsyncIterable[ChatItem]) -> AsyncIterator[ChatItem]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
