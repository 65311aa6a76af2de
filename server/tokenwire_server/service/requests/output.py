"""What turning ids into a reply takes, whether an engine sampled them or the caller sent them."""

import secrets
from collections.abc import Sequence
from itertools import groupby

from msgspec.structs import replace

from tokenwire.v1 import generation_pb2
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.events import (
    Event,
    Piece,
)
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.output.choice import OutputOptions
from tokenwire_server.output.reply import Finish

FINISH_REASONS = {
    Finish.STOP: generation_pb2.FINISH_REASON_STOP,
    Finish.LENGTH: generation_pb2.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: generation_pb2.FINISH_REASON_TOOL_CALLS,
}


def new_chat_id() -> str:
    return f"chatcmpl-{secrets.token_hex(12)}"


def start_from_prompt(output: OutputOptions, conversation: Conversation, prompt: Prompt) -> None:
    """Sets where the reply begins: the prompt may end inside a text, a thought or a call."""
    assert output.format
    continued = "".join(conversation.messages[-1].texts) if conversation.continue_final else ""
    output.continues_text = bool(continued)
    output.start = output.format.start(prompt.ids, continued, output.tools)


def joined(events: Sequence[Event]) -> Sequence[Event]:
    """Makes one event of neighbours that add to the same thought, text or call."""
    if len(events) <= 1:
        return events
    result: list[Event] = []
    for _, group in groupby(events, type):
        alike = list(group)
        pieces = [event for event in alike if isinstance(event, Piece)]
        text = "".join([piece.text for piece in pieces])
        result += [replace(pieces[0], text=text)] if pieces else alike
    return result
