"""Reads the usual shapes of message in a long history, far faster than field by field.

Any other shape, and anything wrong, is left to the general reader, which gives the same result.
"""

from typing import Any, Literal

import msgspec

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.tokenizer_pb2 import TokenizeChatRequest


class _Function(msgspec.Struct):
    name: str
    arguments: str


class _Call(msgspec.Struct):
    id: str
    function: _Function
    type: Literal["function"] = "function"


class _Message(msgspec.Struct, forbid_unknown_fields=True):
    role: str
    content: str | None = None
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: None = None


def add_if_usual(request: ChatRequest | TokenizeChatRequest, value: Any) -> bool:
    """Takes an element of a parsed body's `messages`, and says whether it was added."""
    try:
        own = msgspec.convert(value, _Message)
    except msgspec.ValidationError:
        return False
    message = request.messages.add(role=own.role)
    if own.content is not None:
        message.content = own.content
    if own.tool_call_id is not None:
        message.tool_call_id = own.tool_call_id
    if own.name is not None:
        message.name = own.name
    if (reasoning := own.reasoning or own.reasoning_content) is not None:
        message.reasoning = reasoning
    for call in own.tool_calls or ():
        message.tool_calls.add(
            id=call.id, name=call.function.name, arguments=call.function.arguments
        )
    return True
