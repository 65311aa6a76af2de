"""OpenAI-style messages and tools to their proto messages."""

import json
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from tokenwire._replies import ChatReply
from tokenwire._schemas import tool_of
from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.conversation_pb2 import ContentPart, Message, Tool, ToolCall
from tokenwire.wire.fields import HALF_A_CHARACTER, Fields, as_string, refuse_type
from tokenwire.wire.images import image_at, image_part, is_image

MESSAGE_KEYS = frozenset(
    {
        *("role", "content", "name", "refusal", "tool_calls", "tool_call_id"),
        *("reasoning", "reasoning_content", "token_ids", "stop_reason"),
    }
)
_KNOWN_KEYS = MESSAGE_KEYS | {"weight", "audio", "function_call", "annotations"}


def read_message(value: object, path: str) -> Message:
    if isinstance(value, ChatReply):
        return value.message
    if isinstance(value, Message):
        return value
    if not _KNOWN_KEYS.issuperset((fields := Fields(value, path)).data):
        _refuse_misspelt_keys(fields)
    fill_message(message := Message(), fields)
    return message


def _refuse_misspelt_keys(fields: Fields) -> None:
    """Other keys pass, as programs keep their own notes in messages."""
    absent = _KNOWN_KEYS - fields.data.keys()
    for key in map(str, fields.data.keys() - _KNOWN_KEYS):
        for meant in get_close_matches(key[:40], absent, 1, cutoff=0.85):
            raise InvalidRequestError(f"is not a key; is {meant!r} meant?", field=fields.path(key))


def fill_message(message: Message, fields: Fields) -> None:
    """A long history has hundreds of messages, so this makes no call for a key that is absent."""
    data = fields.data
    message.role = fields.required_string("role")
    content = data.get("content")
    if isinstance(content, str):
        try:
            message.content = content
        except ValueError:  # Leaving this check to protobuf saves encoding the text twice.
            raise InvalidRequestError(HALF_A_CHARACTER, field=fields.path("content")) from None
    elif isinstance(content, list | tuple):
        _read_parts(fields, message)
    elif content is not None:
        refuse_type(content, "a string or an array of parts", fields.path("content"))
    elif "refusal" in fields:
        message.content = fields.required_string("refusal")
    if data.get("audio") is not None:
        raise UnsupportedError("is not supported", field=fields.path("audio"))
    # These two are OpenAI's older spelling of a call and its result, which have no ids.
    if data.get("function_call") is not None:
        _add_function(fields.object("function_call"), message.tool_calls.add())
    if data["role"] == "function":
        message.role = "tool"
        if content is None:
            message.content = ""
    if data.get("name") is not None:
        message.name = fields.required_string("name")
    if "tool_calls" in data:
        for call, path in fields.items("tool_calls"):
            _add_call(call, path, message)
    if data.get("tool_call_id") is not None:
        message.tool_call_id = fields.required_string("tool_call_id")
    if "reasoning" in data or "reasoning_content" in data:
        reasoning = fields.string("reasoning") or fields.string("reasoning_content")
        if reasoning is not None:
            message.reasoning = reasoning
    if data.get("weight") is not None:
        message.weight = fields.number("weight") or 0
    if "token_ids" in data:
        read_sampled_ids(fields, message)


def add_processor_options(messages: Iterable[Message], body: Fields) -> None:
    """vLLM's field is for all of a request's images, and the protos have it in each."""
    if body.data.get("mm_processor_kwargs"):
        options = body.json_text("mm_processor_kwargs") or ""
        for part in (part for message in messages for part in message.parts):
            if not part.HasField("text"):
                part.processor_options = part.processor_options or options


def read_tool(value: object, path: str) -> Tool:
    if isinstance(value, Tool):
        return value
    if callable(value):
        return tool_of(value, path)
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
                return image_at(fields.object("image_url"), "url", path)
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
    kind = fields.required_string("type")
    if kind not in ("text", "input_text", "output_text", "refusal"):
        problem = f"parts of type {kind[:40]!r} are not supported here"
        raise UnsupportedError(f"{problem}; a message takes text and image_url", field=path)
    key = "refusal" if kind == "refusal" else "text"
    return fields.required_string(key)


def _add_call(value: object, path: str, message: Message) -> None:
    if isinstance(value, ToolCall):
        message.tool_calls.append(value)
        return
    fields = Fields(value, path)
    call = message.tool_calls.add()
    call.id = fields.string("id") or ""
    if fields.data.get("type") == "custom":  # Such a tool takes one text.
        custom = fields.require("custom").object("custom")
        call.name = custom.required_string("name")
        call.arguments = json.dumps({"input": custom.required_string("input")}, ensure_ascii=False)
    else:
        _add_function(function_of(fields), call)


def _add_function(function: Fields, call: ToolCall) -> None:
    call.name = function.required_string("name")
    call.arguments = function.json_text("arguments") or ""


def read_sampled_ids(fields: Fields, message: Message) -> None:
    message.token_ids[:] = fields.token_ids("token_ids") or ()
    if message.token_ids and "stop_reason" in fields:
        if isinstance(fields.data["stop_reason"], str):
            message.stop_string = fields.string("stop_reason") or ""
        else:
            message.stop_token_id = fields.integer("stop_reason") or 0
