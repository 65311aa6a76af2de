"""What turning ids into a reply takes, whether an engine sampled them or the caller sent them."""

import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from tokenwire.v1 import generation_pb2
from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.events import (
    Arguments,
    CallEnd,
    CallStart,
    Event,
    Piece,
    Reasoning,
    Text,
)
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.output.choice import OutputOptions
from tokenwire_server.output.reply import Finish

FINISH_REASONS = {
    Finish.STOP: generation_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: generation_pb2.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: generation_pb2.FINISH_REASON_TOOL_CALLS,
}
_PLACES: dict[type, int] = {Reasoning: 1, Text: 2, CallStart: 3}


def new_chat_id() -> str:
    return f"chatcmpl-{secrets.token_hex(12)}"


def start_from_prompt(output: OutputOptions, conversation: Conversation, prompt: Prompt) -> None:
    """Sets where the reply begins: the prompt may end inside a text, a thought or a call."""
    assert output.format
    continued = "".join(conversation.messages[-1].texts) if conversation.continue_final else ""
    output.continues_text = bool(continued)
    output.start = output.format.start(prompt.ids, continued, output.tools)


def text_of(events: Sequence[Event]) -> str:
    return "".join([event.text for event in events if type(event) is Text])


def as_one_piece(events: Sequence[Event]) -> Piece | None:
    """Takes one event or more. None unless they only add to one thought, text or call."""
    first = events[0]
    if not isinstance(first, Piece):
        return None
    if len(events) == 1:
        return first
    texts = [own.text for own in events if type(own) is type(first)]
    return replace(first, text="".join(texts)) if len(texts) == len(events) else None


def in_chunk_order(events: Sequence[Event]) -> list[list[Event]]:
    """Cuts the events wherever one chunk, whose parts have a fixed order, would rearrange them."""
    runs: list[list[Event]] = [[]]
    reached = 0
    for event in events:
        place = _PLACES.get(type(event), reached if reached == _PLACES[CallStart] else 0)
        if place < reached:
            runs.append([])
        runs[-1].append(event)
        reached = place
    return runs


def chat_chunk(index: int, events: Sequence[Event]) -> ChatChunk:
    chunk = ChatChunk(index=index, text=text_of(events))
    calls = chunk.tool_calls
    for event in events:
        if type(event) is Reasoning:
            chunk.reasoning += event.text
        elif type(event) is CallStart:
            calls.add(index=event.index, id=event.id, name=event.name)
        elif type(event) is Arguments:
            (calls[-1] if calls else calls.add(index=event.index)).arguments += event.text
        elif type(event) is CallEnd:
            (calls[-1] if calls else calls.add(index=event.index)).is_complete = True
    return chunk
