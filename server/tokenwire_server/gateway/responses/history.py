"""The input items of a Responses body as messages, each in the place where it was sent."""

import json

from tokenwire.errors import UnsupportedError
from tokenwire.v1.conversation_pb2 import ToolCall
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.responses import custom_input
from tokenwire_server.gateway.responses.content import ContentReader
from tokenwire_server.gateway.responses.tools import SEARCH, Tools, qualified_name
from tokenwire_server.gateway.translate import thoughts
from tokenwire_server.gateway.translate.documents import joined
from tokenwire_server.gateway.translate.records import readable_json, record
from tokenwire_server.gateway.translate.request_builder import Content, RequestBuilder

# OpenAI defines these tools, and the caller runs them.
_BUILT_IN_CALLS = ("local_shell_call", "shell_call", "apply_patch_call", "computer_call")
# The items that are shown as records, each with the role in which it is.
_RECORDED = {
    **dict.fromkeys(
        (
            *("web_search_call", "file_search_call", "code_interpreter_call"),
            *("image_generation_call", "mcp_list_tools", "mcp_call", "mcp_approval_request"),
            *("program", "program_output", "clock_call", "clock_call_output"),
            *("video_metadata_call", "video_metadata_call_output"),
            *("video_read_call", "video_read_call_output", "tool_search_call"),
        ),
        "assistant",
    ),
    "mcp_approval_response": "user",
    "current_time_reminder": "developer",
    "reasoning_deadline": "developer",
}
_WHY_REFUSED = {
    "compaction": "only OpenAI can read its summary; send the items that it stands for",
    "compaction_trigger": "this server does not compact; ask the model for a summary",
}
_BOOKKEEPING = ("type", "id", "status")


class HistoryReader:
    def __init__(self, builder: RequestBuilder, tools: Tools, ignored: Ignored) -> None:
        self._builder = builder
        self._tools = tools
        self._ignored = ignored
        self._content = ContentReader(ignored)
        self.updates: list[Fields] = []
        """The `configuration_update` items, whose settings hold from where they stand."""

    def read(self, item: Fields, path: str) -> None:
        match kind := item.string("type") or "message":
            case "message":
                self._read_message(item, path)
            case "agent_message":  # Codex's agents write to each other in these.
                self._note_others(item, "author", "recipient", "content")
                author, recipient = map(item.required_string, ("author", "recipient"))
                heading = f"Message from {author} to {recipient}:"
                content = joined([heading, *self._content.parts(item, "content")])
                self._builder.add("user", content, path)
            case "reasoning":
                turn = self._builder.assistant_message(path, continues=False)
                turn.thoughts.append(self._thought(item))
            case "function_call":
                self._note_others(item, "call_id", "name", "namespace", "arguments")
                self._add_call(item, path, qualified_name(item), item.json_text("arguments"))
            case "custom_tool_call":
                self._note_others(item, "call_id", "name", "namespace", "input")
                arguments = custom_input.as_arguments(item.required_string("input"))
                self._add_call(item, path, qualified_name(item), arguments)
            case "function_call_output" | "custom_tool_call_output":
                self._read_output(item, path)
            case "tool_search_call" if _is_run_by_client(item):
                self._note_others(item, "call_id", "execution", "arguments")
                self._add_call(item, path, SEARCH, item.json_text("arguments"))
            case "tool_search_output":
                self._read_found_tools(item, path)
            case "additional_tools":
                self._note_others(item, "role", "tools")
                self._tools.add_from(item)
            case "configuration_update":
                self._note_others(item, "reasoning", "text", "tools")
                self._tools.update(item.object("tools"))
                self.updates.append(item)
            case _ if kind in _BUILT_IN_CALLS:
                arguments = readable_json(item, self._ignored, (*_BOOKKEEPING, "call_id"))
                self._add_call(item, path, kind.removesuffix("_call"), arguments)
            case _ if kind.removesuffix("_output") in _BUILT_IN_CALLS:
                self._builder.add("tool", self._built_in_output(item), path, _call_id(item))
            case _ if kind in _RECORDED:
                self._add_record(item, path, _RECORDED[kind])
            case _:
                problem = f"items of type {kind[:40]!r} are not supported"
                why = f": {_WHY_REFUSED[kind]}" if kind in _WHY_REFUSED else ""
                raise UnsupportedError(problem + why, field=item.path("type"))

    def _read_message(self, item: Fields, path: str) -> None:
        self._note_others(item, "role", "content")
        if (role := item.required_string("role")) == "assistant":
            turn = self._builder.assistant_message(path, continues=False)
            turn.add_texts(self._content.texts(item, "content"))
        else:
            self._builder.add(role, self._content.parts(item.require("content"), "content"), path)

    def _thought(self, item: Fields) -> str:
        """The item's `content`, or else its decoded `encrypted_content`, or else its summary."""
        self._note_others(item, "content", "encrypted_content", "summary")
        if text := "".join(self._content.texts(item, "content")):
            return text
        packed = item.string("encrypted_content")
        if packed and (thought := thoughts.unpack(packed)) is not None:
            return thought
        if packed:
            self._ignored.add(item.path("encrypted_content"))
        return "\n\n".join(self._content.texts(item, "summary"))

    def _add_call(self, item: Fields, path: str, name: str, arguments: str | None) -> None:
        call = ToolCall(id=_call_id(item), name=name, arguments=arguments)
        self._builder.assistant_message(path).calls.append(call)

    def _read_output(self, item: Fields, path: str) -> None:
        """One with no `call_id` answers no call, and formats have results only for calls."""
        self._note_others(item, "call_id", "name", "namespace", "output")
        content = self._content.parts(item, "output")
        if "call_id" in item:
            self._builder.add("tool", content, path, _call_id(item))
        else:
            tool = qualified_name(item) if "name" in item else "a tool"
            self._builder.add("user", joined([f"Output of {tool}:", *content]), path)

    def _built_in_output(self, item: Fields) -> list[Content]:
        """A text that came of a call which went well is given as it is."""
        if item.string("type") == "computer_call_output":
            self._note_others(item, "call_id", "output")
            return [self._content.image(item.object("output"), item.path("output"))]
        if isinstance(item.data.get("output"), str) and item.string("status") != "failed":
            self._note_others(item, "call_id", "output")
            return self._content.parts(item, "output")
        return [readable_json(item, self._ignored, ("id", "call_id"))]

    def _read_found_tools(self, item: Fields, path: str) -> None:
        """They join the other tools, so the result need only name them."""
        self._note_others(item, "call_id", "execution", "tools")
        found = {"tools": self._tools.add_from(item)}
        if _is_run_by_client(item):
            self._builder.add("tool", [json.dumps(found, ensure_ascii=False)], path, _call_id(item))
        else:
            self._add_record(Fields({"type": item.data["type"], **found}, path), path, "assistant")

    def _add_record(self, item: Fields, path: str, role: str) -> None:
        is_referred_to = item.string("type") == "mcp_approval_request"
        text = record(item, self._ignored, () if is_referred_to else ("id",))
        if role == "assistant":
            self._builder.assistant_message(path).add_record(text)
        else:
            self._builder.add(role, [text], path)

    def _note_others(self, item: Fields, *read: str) -> None:
        self._ignored.add_others(item, (*_BOOKKEEPING, *read))


def _is_run_by_client(search: Fields) -> bool:
    return "call_id" in search and search.string("execution") != "server"


def _call_id(item: Fields) -> str:
    """A local shell's items may have it as their `id`."""
    is_shell = item.required_string("type").startswith("local_shell")
    return item.required_string("id" if is_shell and "call_id" not in item else "call_id")
