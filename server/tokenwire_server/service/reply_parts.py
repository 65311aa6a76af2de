"""How a generated reply reaches a transport: as parts, in order, which go to its `Sink`.

A part is what one chunk of the gRPC stream says, but with the model's output as events. So an HTTP
API can write its own events for a token, and no proto message is made for that.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from tokenwire.v1.chat_pb2 import ChatChunk, ToolCallDelta
from tokenwire.v1.completion_pb2 import CompletionChunk
from tokenwire_server.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from tokenwire_server.chat.job import Score

Chunk = TypeVar("Chunk", ChatChunk, CompletionChunk)
_OUTPUT_FIELDS = frozenset({"index", "text", "reasoning", "tool_calls"})


class ReplyPart(Struct, Generic[Chunk]):
    index: int
    """Which choice it adds to."""
    events: Sequence[Event]
    """In a chunk's order: the rest of an open call, a thought, a text, and then new calls."""
    details: Chunk | None = None
    """All the chunk's other fields, such as ids and usage. None for most parts, which have none."""
    prompt_scores: Sequence[Score] = ()
    """Scores that the service has yet to add to `details`. A sink never gets a part with any."""


class Sink(Protocol[Chunk]):
    keeps_reply: bool
    """Whether the whole reply stays in memory until it is complete."""
    reads_every_usage: bool
    """False if only the first part needs the running usage that the request asks for."""

    def try_write(self, part: ReplyPart[Chunk]) -> bool:
        """Takes the part if that needs no waiting, which spares the call's task a wake-up."""

    async def write(self, part: ReplyPart[Chunk]) -> None:
        """Takes any part that `try_write` did not, and waits while the reader is behind."""


class Collector(Generic[Chunk]):
    """The sink of a reply that is sent whole."""

    keeps_reply = True
    reads_every_usage = False

    def __init__(self, take: Callable[[ReplyPart[Chunk]], object]) -> None:
        self._take: Callable[[ReplyPart[Chunk]], object] = take

    def try_write(self, part: ReplyPart[Chunk]) -> bool:
        self._take(part)
        return True

    async def write(self, part: ReplyPart[Chunk]) -> None:
        self._take(part)


Generate = Callable[[Sink[Chunk]], Awaitable[None]]
"""A streaming RPC that has been given its request and its caller."""


def text_of(events: Sequence[Event]) -> str:
    return "".join([event.text for event in events if type(event) is Text])


def chat_chunk(part: ReplyPart[ChatChunk]) -> ChatChunk:
    """Uses up the part's `details`."""
    return with_events(ChatChunk() if part.details is None else part.details, part)


def with_events(chunk: ChatChunk, part: ReplyPart[ChatChunk]) -> ChatChunk:
    """Writes into the chunk all of the part but its `details`."""
    if part.index:
        chunk.index = part.index
    for event in part.events:
        if type(event) is Text:
            chunk.text += event.text
        elif type(event) is Reasoning:
            chunk.reasoning += event.text
        elif type(event) is CallStart:
            chunk.tool_calls.add(index=event.index, id=event.id, name=event.name)
        elif type(event) is Arguments:
            _last_call(chunk, event.index).arguments += event.text
        elif type(event) is CallEnd:
            _last_call(chunk, event.index).is_complete = True
    return chunk


def completion_chunk(part: ReplyPart[CompletionChunk]) -> CompletionChunk:
    """Uses up the part's `details`."""
    chunk = CompletionChunk() if part.details is None else part.details
    chunk.index, chunk.text = part.index, text_of(part.events)
    return chunk


def part_of(chunk: Chunk) -> ReplyPart[Chunk]:
    """The inverse of `chat_chunk` and `completion_chunk`. It uses up the chunk."""
    events = list(_events_of(chunk))
    part: ReplyPart[Chunk] = ReplyPart(chunk.index, events)
    for field, _ in chunk.ListFields():
        if field.name in _OUTPUT_FIELDS:
            chunk.ClearField(field.name)  # type: ignore[arg-type]
        else:
            part.details = chunk
    return part


def _last_call(chunk: ChatChunk, index: int) -> ToolCallDelta:
    calls = chunk.tool_calls
    return calls[-1] if calls else calls.add(index=index)


def _events_of(chunk: ChatChunk | CompletionChunk) -> Iterator[Event]:
    calls = chunk.tool_calls if isinstance(chunk, ChatChunk) else ()
    for call in calls:
        if not call.name:
            yield from _call_events(call)
    if isinstance(chunk, ChatChunk) and chunk.reasoning:
        yield Reasoning(chunk.reasoning)
    if chunk.text:
        yield Text(chunk.text)
    for call in calls:
        if call.name:
            yield CallStart(call.index, call.id, call.name)
            yield from _call_events(call)


def _call_events(call: ToolCallDelta) -> Iterator[Event]:
    if call.arguments:
        yield Arguments(call.index, call.arguments)
    if call.is_complete:
        yield CallEnd(call.index)
