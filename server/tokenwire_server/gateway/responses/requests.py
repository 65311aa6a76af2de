"""A Responses body as a ChatRequest."""

from collections.abc import Sequence

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import TemplateOptions, ToolCall
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.images import image_part
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.responses.stored import Item
from tokenwire_server.gateway.responses.tools import Tools, qualified_name
from tokenwire_server.gateway.translate import extensions, thoughts
from tokenwire_server.gateway.translate.request_builder import Content, ImageContent, RequestBuilder

_UNSUPPORTED = {**dict.fromkeys(("background", "conversation", "prompt")), "top_logprobs": 0}
_READ = {
    *_UNSUPPORTED,
    *extensions.FIELDS,
    *("model", "input", "instructions", "previous_response_id", "stream", "store", "metadata"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "include"),
    *("max_output_tokens", "truncation"),
}
_NAMES = {
    "messages": "input",
    "sampling.max_tokens": "max_output_tokens",
    "output_format": "text.format",
    "template_options.reasoning_effort": "reasoning.effort",
    **extensions.NAMES,
}
_PACKED = "reasoning.encrypted_content"
_READ_IN_ITEMS = {
    *("type", "id", "status", "role", "content", "summary", "encrypted_content"),
    *("name", "namespace", "arguments", "call_id", "output"),
}


class Translation:
    """The `request` that a body asks for, and what the reply's writer must know of the body."""

    def __init__(self, body: Fields, items: list[Item], ignored: Ignored) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        self._ignored = ignored
        self.builder = RequestBuilder(_NAMES)
        self.tools = Tools(body, self.builder, ignored)
        self.packs_thoughts = _PACKED in body.strings("include")
        if instructions := body.string("instructions"):
            self.builder.add("system", [instructions], "instructions")
        for item, path in items:
            self._read_item(Fields(item, path), path)
        effort = body.object("reasoning").string("effort")
        self.request = ChatRequest(
            model=body.string("model"),
            messages=self.builder.messages(),
            tools=self.builder.tools,
            tool_choice=self.tools.choice(body),
            parallel_tool_calls=body.boolean("parallel_tool_calls"),
            output_format=_output_format(body.object("text").object("format")),
            template_options=TemplateOptions(
                reasoning_effort=effort, reasoning_effort_is_hint=True
            ),
            clamp_max_tokens=True,
        )
        extensions.apply(body, self.request, body.integer("max_output_tokens"))
        self._note_ignored(body)

    def _note_ignored(self, body: Fields) -> None:
        ignored = self._ignored
        ignored.add_others(body, _READ)
        ignored.add_others(body.object("reasoning"), ("effort",))
        ignored.add_others(body.object("text"), ("format",))
        ignored.add_others(
            body.object("text").object("format"), ("type", "name", "schema", "strict")
        )
        for wanted in body.strings("include"):
            if wanted != _PACKED:
                ignored.add(f"include:{wanted}")
        if body.string("truncation") not in (None, "disabled"):
            ignored.add("truncation")

    def _read_item(self, item: Fields, path: str) -> None:
        builder = self.builder
        self._ignored.add_others(item, _READ_IN_ITEMS)
        match item.string("type") or "message":
            case "message" if item.string("role") == "assistant":
                builder.assistant_message(path, continues=False).add_texts(
                    self._texts(item, "content")
                )
            case "message":
                role = item.required_string("role")
                builder.add(role, self._content(item.require("content"), "content"), path)
            case "reasoning":
                builder.assistant_message(path, continues=False).thoughts.append(
                    self._thought(item)
                )
            case "function_call":
                call_id = item.required_string("call_id")
                call = ToolCall(
                    id=call_id, name=qualified_name(item), arguments=item.json_text("arguments")
                )
                builder.assistant_message(path).calls.append(call)
            case "function_call_output":
                call_id = item.required_string("call_id")
                builder.add("tool", self._content(item, "output"), path, call_id)
            case other:
                problem = f"items of type {other[:40]!r} are not supported"
                raise UnsupportedError(problem, field=item.path("type"))

    def _thought(self, item: Fields) -> str:
        """The item's `content`, or else its decoded `encrypted_content`, or else its summary."""
        if text := "".join(self._texts(item, "content")):
            return text
        packed = item.string("encrypted_content")
        if packed and (thought := thoughts.unpack(packed)) is not None:
            return thought
        if packed:
            self._ignored.add(item.path("encrypted_content"))
        return "\n\n".join(self._texts(item, "summary"))

    def _texts(self, item: Fields, key: str) -> list[str]:
        if isinstance(content := item.data.get(key), str):
            return [as_string(content, item.path(key))]
        return [self._text(Fields(*part), part[1]) for part in item.items(key)]

    def _content(self, item: Fields, key: str) -> Sequence[Content]:
        if isinstance(item.data.get(key), str):
            return self._texts(item, key)
        parts = ((Fields(part, path), path) for part, path in item.items(key))
        return [
            (self._image if part.string("type") == "input_image" else self._text)(part, path)
            for part, path in parts
        ]

    def _image(self, part: Fields, path: str) -> ImageContent:
        if "file_id" in part:
            problem = "is not supported, as no files are stored here; send image_url"
            raise UnsupportedError(problem, field=part.path("file_id"))
        self._ignored.add_image_options(part, ("type", "image_url"))
        return ImageContent(image_part(part.required_string("image_url"), path), path)

    def _text(self, part: Fields, path: str) -> str:
        kind = part.required_string("type")
        if kind != "refusal" and not kind.endswith("text"):
            raise UnsupportedError(
                f"parts of type {kind[:40]!r} are not supported here", field=path
            )
        key = "refusal" if kind == "refusal" else "text"
        self._ignored.add_others(part, ("type", key))
        return part.required_string(key)


def _output_format(shape: Fields) -> OutputFormat | None:
    match shape.string("type") or "text":
        case "text":
            return None
        case "json_object":
            return OutputFormat(json_object=True)
        case "json_schema":
            return OutputFormat(json_schema=shape.require("schema").json_text("schema"))
        case other:
            problem = f"must be 'text', 'json_object' or 'json_schema', not {other[:40]!r}"
            raise InvalidRequestError(problem, field=shape.path("type"))
