"""A Messages body as a ChatRequest."""

from collections.abc import Sequence
from itertools import groupby

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest, ToolChoice
from tokenwire.v1.conversation_pb2 import ContentPart, TemplateOptions, Tool, ToolCall
from tokenwire.v1.generation_pb2 import OutputFormat
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.images import from_base64, image_part
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate import extensions, thoughts
from tokenwire_server.gateway.translate.request_builder import Content, ImageContent, RequestBuilder

_READ = {
    *extensions.FIELDS,
    *("model", "messages", "system", "max_tokens", "stream", "stop_sequences"),
    *("tools", "tool_choice", "thinking", "output_config", "output_format"),
}
_READ_IN_BLOCKS = {
    *("type", "text", "thinking", "signature", "id", "name", "input"),
    *("tool_use_id", "content", "tool_name", "source"),
}
_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "any": ToolChoice.MODE_REQUIRED,
    "none": ToolChoice.MODE_NONE,
}
_EFFORTS = {"disabled": "none", "enabled": "medium", "adaptive": None, "between_tools": None}
# Claude Code starts its system prompt with such a line, meant for Anthropic's billing. It differs
# from call to call, so the prefix cache could keep nothing after it.
_BILLING = "x-anthropic-billing-header:"


class Translation:
    """The `request` that a body asks for, and what the reply's writer must know of the body."""

    def __init__(self, body: Fields, ignored: Ignored) -> None:
        self._ignored = ignored
        thinking, config = body.object("thinking"), body.object("output_config")
        self.builder = RequestBuilder(
            {
                "sampling.stop": "stop_sequences",
                "output_format": "output_config.format" if "format" in config else "output_format",
                "template_options.reasoning_effort": "output_config.effort"
                if "effort" in config
                else "thinking",
                "template_options.continue_final_message": "messages",
                **extensions.NAMES,
            }
        )
        self.hides_thoughts = thinking.string("display") == "omitted"
        self._read_system(body)
        sent = [(Fields(*item), item[1]) for item in body.require("messages").items("messages")]
        # The API joins messages of one role that follow each other.
        for role, run in groupby(sent, key=lambda pair: pair[0].required_string("role")):
            adjacent, paths = zip(*run, strict=True)
            self._read_messages(role, adjacent, paths[0])
        built_in_tools = [self._read_tool(Fields(*item), item[1]) for item in body.items("tools")]
        messages, choice = self.builder.messages(), body.object("tool_choice")
        last = messages[-1] if messages else None
        is_serial = choice.boolean("disable_parallel_tool_use")
        self.request = ChatRequest(
            model=body.string("model"),
            messages=messages,
            tools=self.builder.tools,
            tool_choice=_tool_choice(choice, built_in_tools),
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
        )
        extensions.apply(body, self.request, body.integer("max_tokens"))
        self.request.sampling.stop.extend(body.strings("stop_sequences"))
        ignored.add_others(body, _READ)
        ignored.add_others(thinking, ("type", "display"))
        ignored.add_others(choice, ("type", "name", "disable_parallel_tool_use"))
        ignored.add_others(config, ("effort", "format"))

    def _read_system(self, body: Fields) -> None:
        texts = [self._text(block) for block in self._blocks(body, "system")]
        if texts and texts[0].startswith(_BILLING) and "\n" not in texts[0].strip():
            self._ignored.add("system:billing-header")
            del texts[0]
        if any(texts):
            self.builder.add("system", texts, "system")

    def _read_messages(self, role: str, messages: Sequence[Fields], path: str) -> None:
        blocks = []
        for message in messages:
            blocks += self._blocks(message.require("content"), "content")
            self._ignored.add_others(message, ("role", "content"))
        if role == "assistant":
            self._read_assistant_message(blocks, path)
            return
        if role not in ("user", "system"):
            problem = f"must be 'user', 'assistant' or 'system', not {role[:40]!r}"
            raise InvalidRequestError(problem, field=f"{path}.role")
        results = [block for block in blocks if block.string("type") == "tool_result"]
        for result in results:
            content = [self._content(block) for block in self._blocks(result, "content")]
            self.builder.add("tool", content, path, result.required_string("tool_use_id"))
        content = [
            self._content(block) for block in blocks if block.string("type") != "tool_result"
        ]
        if content or not results:
            self.builder.add(role, content, path)

    def _read_assistant_message(self, blocks: list[Fields], path: str) -> None:
        message = self.builder.assistant_message(path)
        for block in blocks:
            match block.string("type"):
                case "thinking":
                    packed = thoughts.unpack(block.string("signature") or "")
                    message.thoughts.append(block.string("thinking") or packed or "")
                case "redacted_thinking":
                    pass  # Only Anthropic can read it. Its data is named as ignored.
                case "tool_use":
                    name, call_id = (block.required_string(key) for key in ("name", "id"))
                    message.calls.append(
                        ToolCall(id=call_id, name=name, arguments=block.json_text("input") or "{}")
                    )
                case _:
                    message.add_texts([self._text(block)])

    def _blocks(self, holder: Fields, key: str) -> list[Fields]:
        if isinstance(content := holder.data.get(key), str):
            return [Fields({"type": "text", "text": as_string(content, holder.path(key))})]
        blocks = [Fields(*item).require("type") for item in holder.items(key)]
        for block in blocks:
            self._ignored.add_others(block, _READ_IN_BLOCKS)
        return blocks

    def _content(self, block: Fields) -> Content:
        if block.string("type") != "image":
            return self._text(block)
        source, path = block.require("source").object("source"), block.path("source")
        self._ignored.add_others(source, ("type", "media_type", "data", "url"))
        match source.required_string("type"):
            case "base64":
                text = source.required_string("data")
                return ImageContent(ContentPart(image=from_base64(text.encode(), path)), path)
            case "url":
                return ImageContent(image_part(source.required_string("url"), path), path)
            case other:
                problem = f"must be 'base64' or 'url', not {other[:40]!r}; no files are stored here"
                raise UnsupportedError(problem, field=source.path("type"))

    def _text(self, block: Fields) -> str:
        """A reference to a tool is its name, since the model is shown all tools from the start."""
        kind = block.string("type") or ""
        if not (key := {"text": "text", "tool_reference": "tool_name"}.get(kind)):
            problem = f"blocks of type {kind[:40]!r} are not supported here"
            raise UnsupportedError(problem, field=block.path("type"))
        return block.required_string(key)

    def _read_tool(self, tool: Fields, path: str) -> str | None:
        """Returns the name of a tool that Anthropic defines, which the model is not shown."""
        if (kind := tool.string("type")) not in (None, "custom"):
            self._ignored.add(f"tools:{kind}")
            return tool.string("name")
        self._ignored.add_others(tool, ("type", "name", "description", "input_schema", "strict"))
        function = Tool(
            name=tool.required_string("name"),
            description=tool.string("description"),
            parameters=tool.json_text("input_schema"),
            strict=tool.boolean("strict"),
        )
        self.builder.add_tool(function, path)
        return None


def _effort(thinking: Fields, config: Fields) -> str | None:
    if (kind := thinking.string("type") or "adaptive") not in _EFFORTS:
        problem = f"must be one of {', '.join(_EFFORTS)}, not {kind[:40]!r}"
        raise InvalidRequestError(problem, field=thinking.path("type"))
    return _EFFORTS[kind] if kind == "disabled" else config.string("effort") or _EFFORTS[kind]


def _tool_choice(choice: Fields, built_in_tools: list[str | None]) -> ToolChoice | None:
    if not choice.data:
        return None
    if (kind := choice.required_string("type")) in _MODES:
        return ToolChoice(mode=_MODES[kind])
    if kind != "tool":
        problem = f"must be 'auto', 'any', 'tool' or 'none', not {kind[:40]!r}"
        raise InvalidRequestError(problem, field=choice.path("type"))
    if (name := choice.required_string("name")) in built_in_tools:
        problem = f"this server has no {name[:40]!r} tool to force; it calls only the caller's own"
        raise UnsupportedError(problem, field="tool_choice")
    return ToolChoice(name=name)


def _output_format(shape: Fields) -> OutputFormat | None:
    if not shape.data:
        return None
    if shape.string("type") != "json_schema":
        raise InvalidRequestError("must be 'json_schema'", field=shape.path("type"))
    return OutputFormat(json_schema=shape.require("schema").json_text("schema"))
