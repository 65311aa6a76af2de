"""A Responses body as a ChatRequest."""

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import TemplateOptions
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.responses.history import HistoryReader
from tokenwire_server.gateway.responses.stored import Item
from tokenwire_server.gateway.responses.tools import Tools
from tokenwire_server.gateway.translate import extensions
from tokenwire_server.gateway.translate.request_builder import RequestBuilder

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
    **extensions.NAMES,
}
_PACKED = "reasoning.encrypted_content"


class Translation:
    """The `request` that a body asks for, and what the reply's writer must know of the body."""

    def __init__(self, body: Fields, items: list[Item], ignored: Ignored) -> None:
        refuse_unsupported(body, _UNSUPPORTED)
        self.builder = RequestBuilder(names := dict(_NAMES))
        self.tools = Tools(body, ignored)
        self.packs_thoughts = _PACKED in body.strings("include")
        if instructions := body.string("instructions"):
            self.builder.add("system", [instructions], "instructions")
        history = HistoryReader(self.builder, self.tools, ignored)
        for item, path in items:
            history.read(Fields(item, path), path)
        self.builder.offer(self.tools.offered())
        settings = [body, *history.updates]
        reasoning, text = (
            _latest(settings, "reasoning", "effort"),
            _latest(settings, "text", "format"),
        )
        names["template_options.reasoning_effort"] = reasoning.path("effort")
        names["output_format"] = text.path("format")
        self.request = ChatRequest(
            model=body.string("model"),
            messages=self.builder.messages(),
            tools=self.builder.tools,
            tool_choice=self.tools.choice(body),
            parallel_tool_calls=body.boolean("parallel_tool_calls"),
            output_format=_output_format(text.object("format")),
            template_options=TemplateOptions(
                reasoning_effort=reasoning.string("effort"), reasoning_effort_is_hint=True
            ),
            clamp_max_tokens=True,
        )
        extensions.apply(body, self.request, body.integer("max_output_tokens"))
        _note_ignored(body, settings, ignored)


def _latest(settings: list[Fields], group: str, key: str) -> Fields:
    """The last `group` that has the key, or else the body's."""
    groups = [holder.object(group) for holder in settings]
    return next((own for own in reversed(groups) if key in own), groups[0])


def _note_ignored(body: Fields, settings: list[Fields], ignored: Ignored) -> None:
    ignored.add_others(body, _READ)
    for holder in settings:
        ignored.add_others(holder.object("reasoning"), ("effort",))
        ignored.add_others(text := holder.object("text"), ("format",))
        ignored.add_others(text.object("format"), ("type", "name", "schema", "strict"))
    for wanted in body.strings("include"):
        if wanted != _PACKED:
            ignored.add(f"include:{wanted}")
    if body.string("truncation") not in (None, "disabled"):
        ignored.add("truncation")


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
