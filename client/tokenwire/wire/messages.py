"""OpenAI-style messages and tools to their proto messages."""

from collections.abc import Mapping

from tokenwire._replies import ChatReply
from tokenwire.errors import UnsupportedError
from tokenwire.v1.conversation_pb2 import ContentPart, Message, Tool, ToolCall
from tokenwire.wire.fields import Fields, as_string, refuse_type
from tokenwire.wire.images import image_part, is_image


def read_message(value: object, path: str) -> Message:
    if not isinstance(value, dict):
        if isinstance(value, ChatReply):
            return value.message
        if isinstance(value, Message):
            return value
    fields = Fields(value, path)
    message = Message(role=fields.require("role").string("role"))
    content = fields.data.get("content")
    if isinstance(content, str):
        message.content = as_string(content, fields.path("content"))
        if len(fields.data) == 2:
            return message
    elif isinstance(content, list | tuple):
        _read_parts(fields, message)
    elif content is not None:
        refuse_type(content, "a string or an array of parts", fields.path("content"))
    elif "refusal" in fields:
        message.content = fields.string("refusal") or ""
    for key in ("audio", "function_call"):
        if key in fields:
            raise UnsupportedError("is not supported", field=fields.path(key))
    message.MergeFrom(
        Message(
            name=fields.string("name"),
            tool_calls=[_read_call(*item) for item in fields.items("tool_calls")],
            tool_call_id=fields.string("tool_call_id"),
            reasoning=fields.string("reasoning") or fields.string("reasoning_content"),
            token_ids=fields.token_ids("token_ids"),
        )
    )
    if message.token_ids and "stop_reason" in fields:
        if isinstance(fields.data["stop_reason"], str):
            message.stop_string = fields.string("stop_reason") or ""
        else:
            message.stop_token_id = fields.integer("stop_reason") or 0
    return message


def read_tool(value: object, path: str) -> Tool:
    if isinstance(value, Tool):
        return value
    function = function_of(Fields(value, path))
    return Tool(
        name=function.string("name"),
        description=function.string("description"),
        parameters=function.json_text("parameters"),
        strict=function.boolean("strict"),
    )


def function_of(wrapper: Fields) -> Fields:
    """Unwraps `{"type": "function", "function": {"name": ...}}`."""
    if (kind := wrapper.string("type")) not in (None, "function"):
        problem = f"only 'function' is supported, not {kind[:40]!r}"
        raise UnsupportedError(problem, field=wrapper.path("type"))
    return wrapper.require("function").object("function").require("name")


def _read_parts(fields: Fields, message: Message) -> None:
    thoughts: list[str] = []
    for part, path in fields.items("content"):
        if isinstance(part, Mapping) and part.get("type") == "thinking":  # Mistral's shape.
            thoughts += (_read_text(*item) for item in Fields(part, path).items("thinking"))
        else:
            message.parts.append(_read_part(part, path))
    if thoughts:
        message.reasoning = "".join(thoughts)
    if not message.parts and message.role == "tool":  # A tool may have nothing to say.
        message.content = ""


def _read_part(value: object, path: str) -> ContentPart:
    if isinstance(value, dict | Mapping):
        if value.get("type") == "image_url":
            fields = Fields(value, path).require("image_url")
            if isinstance(value["image_url"], Mapping):
                return image_part(fields.object("image_url").require("url").data["url"], path)
            return image_part(value["image_url"], path)  # Mistral's shape.
    elif isinstance(value, ContentPart):
        return value
    elif is_image(value):
        return image_part(value, path)
    return ContentPart(text=_read_text(value, path))


def _read_text(value: object, path: str) -> str:
    if isinstance(value, str):
        return as_string(value, path)
    fields = Fields(value, path)
    kind = fields.require("type").string("type") or ""
    if kind not in ("text", "input_text", "output_text", "refusal"):
        problem = f"parts of type {kind[:40]!r} are not supported here"
        raise UnsupportedError(f"{problem}; a message takes text and image_url", field=path)
    key = "refusal" if kind == "refusal" else "text"
    return fields.require(key).string(key) or ""


def _read_call(value: object, path: str) -> ToolCall:
    if isinstance(value, ToolCall):
        return value
    fields = Fields(value, path)
    function = function_of(fields)
    return ToolCall(
        id=fields.string("id"),
        name=function.string("name"),
        arguments=function.json_text("arguments"),
    )
