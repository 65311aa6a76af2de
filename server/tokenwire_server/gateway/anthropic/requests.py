"""A Messages body as a ChatRequest."""

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.conversation_pb2 import TemplateOptions
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.anthropic.history import HistoryReader
from tokenwire_server.gateway.anthropic.tools import Tools
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate import extensions
from tokenwire_server.gateway.translate.request_builder import RequestBuilder

_READ = {
    *extensions.FIELDS,
    *("model", "messages", "system", "max_tokens", "stream", "stop_sequences"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format"),
}
_EFFORTS = {"disabled": "none", "enabled": "medium", "adaptive": None, "between_tools": None}


class Translation:
    """The `request` that a body asks for, and what the reply's writer must know of the body."""

    def __init__(self, body: Fields, ignored: Ignored) -> None:
        thinking, config = body.object("thinking"), body.object("output_config")
        self.builder = RequestBuilder(
            {
                "sampling.stop": "stop_sequences",
                "output_format": "output_config.format" if "format" in config else "output_format",
                "template_options.reasoning_effort": "output_config.effort"
                if "effort" in config
                else "thinking",
                "template_options.continue_final_message": "messages",
                "thinking_token_budget": "thinking.budget_tokens",
                **extensions.NAMES,
            }
        )
        self.hides_thoughts = thinking.string("display") == "omitted"
        tools = Tools(body, ignored)
        HistoryReader(self.builder, tools, ignored).read(body)
        self.builder.offer(tools.list.offered())
        messages, choice = self.builder.messages(), body.object("tool_choice")
        last = messages[-1] if messages else None
        is_serial = choice.boolean("disable_parallel_tool_use")
        self.request = ChatRequest(
            model=body.string("model"),
            messages=messages,
            tools=self.builder.tools,
            tool_choice=tools.choice(choice),
            parallel_tool_calls=False if is_serial else None,
            output_format=_output_format(
                config.object("format") if "format" in config else body.object("output_format")
            ),
            template_options=TemplateOptions(
                continue_final_message=bool(
                    last and last.role == "assistant" and not last.tool_calls
                ),
                reasoning_effort=_effort(thinking, config),
                reasoning_effort_is_hint=True,
            ),
            clamp_max_tokens=True,
            return_running_usage=True,
            thinking_token_budget=thinking.integer("budget_tokens"),
        )
        extensions.apply(body, self.request, body.integer("max_tokens"))
        self.request.sampling.stop.extend(body.strings("stop_sequences"))
        ignored.add_others(body, _READ)
        ignored.add_others(thinking, ("type", "display", "budget_tokens"))
        ignored.add_others(choice, ("type", "name", "disable_parallel_tool_use"))
        ignored.add_others(config, ("effort", "format"))


def _effort(thinking: Fields, config: Fields) -> str | None:
    if (kind := thinking.string("type") or "adaptive") not in _EFFORTS:
        problem = f"must be one of {', '.join(_EFFORTS)}, not {kind[:40]!r}"
        raise InvalidRequestError(problem, field=thinking.path("type"))
    return _EFFORTS[kind] if kind == "disabled" else config.string("effort") or _EFFORTS[kind]


def _output_format(shape: Fields) -> OutputFormat | None:
    if not shape.data:
        return None
    if shape.string("type") != "json_schema":
        raise InvalidRequestError("must be 'json_schema'", field=shape.path("type"))
    return OutputFormat(json_schema=shape.require("schema").json_text("schema"))
