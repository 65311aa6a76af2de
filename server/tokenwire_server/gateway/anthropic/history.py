"""The system prompt and messages of a Messages body, each in the place where it was sent."""

from collections.abc import Iterator
from itertools import groupby

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.conversation_pb2 import ToolCall
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.anthropic.content import ContentReader, blocks_in, is_recorded
from tokenwire_server.gateway.anthropic.tools import CHANGES, Tools
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.translate import thoughts
from tokenwire_server.gateway.translate.request_builder import RequestBuilder

# Claude Code starts its system prompt with such a line, meant for Anthropic's billing. It differs
# from call to call, so the prefix cache could keep nothing after it.
_BILLING = "x-anthropic-billing-header:"


class HistoryReader:
    def __init__(self, builder: RequestBuilder, tools: Tools, ignored: Ignored) -> None:
        self._builder = builder
        self._tools = tools
        self._ignored = ignored
        self._content = ContentReader(ignored)

    def read(self, body: Fields) -> None:
        self._read_system_prompt(body)
        sent = [(Fields(*item), item[1]) for item in body.require("messages").items("messages")]
        roles = [message.required_string("role") for message, _ in sent]
        last_user = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
        for index, (message, path) in enumerate(sent):
            match roles[index]:
                case "user":
                    self._read_user(message, path)
                case "assistant":
                    self._read_assistant(message, path)
                case "system":
                    self._read_system(message, path, is_before_a_user=index < last_user)
                case other:
                    problem = f"must be 'user', 'assistant' or 'system', not {other[:40]!r}"
                    raise InvalidRequestError(problem, field=message.path("role"))

    def _read_system_prompt(self, body: Fields) -> None:
        texts = [text for block in blocks_in(body, "system") for text in self._content.texts(block)]
        if texts and texts[0].startswith(_BILLING) and "\n" not in texts[0].strip():
            self._ignored.add("system:billing-header")
            del texts[0]
        if any(texts):
            self._builder.add("system", texts, "system")

    def _read_system(self, message: Fields, path: str, is_before_a_user: bool) -> None:
        """One that only changes tools or settings is no message to the model."""
        if "output_config" not in message:
            message.require("content")
        content = [part for block in self._blocks(message) for part in self._content.read(block)]
        self._ignored.add_others(message, ("role", "content", "clear_at"))
        is_cleared = is_before_a_user and message.string("clear_at") == "next_user_message"
        if content and not is_cleared:
            self._builder.add("system", content, path)

    def _read_user(self, message: Fields, path: str) -> None:
        """Each result is a message, and so is each run of other blocks."""
        self._ignored.add_others(message, ("role", "content"))
        if not (blocks := [*self._blocks(message.require("content"))]):
            self._builder.add("user", [], path)
        for are_results, run in groupby(blocks, lambda own: own.string("type") == "tool_result"):
            if are_results:
                for block in run:
                    call_id = block.required_string("tool_use_id")
                    self._builder.add("tool", self._content.result(block), path, call_id)
            else:
                content = [part for block in run for part in self._content.read(block)]
                self._builder.add("user", content, path)

    def _read_assistant(self, message: Fields, path: str) -> None:
        self._ignored.add_others(message, ("role", "content"))
        turn = self._builder.new_assistant_message(path)
        for block in self._blocks(message.require("content")):
            match block.string("type"):
                case "thinking":
                    self._ignored.add_others(block, ("type", "thinking", "signature"))
                    packed = thoughts.unpack(block.string("signature") or "")
                    turn.thoughts.append(block.string("thinking") or packed or "")
                case "redacted_thinking":  # Only Anthropic can read it.
                    self._ignored.add_others(block, ("type",))
                case "tool_use":
                    self._ignored.add_others(block, ("type", "id", "name", "input"))
                    name, call_id = (block.required_string(key) for key in ("name", "id"))
                    turn.calls.append(
                        ToolCall(id=call_id, name=name, arguments=block.json_text("input") or "{}")
                    )
                case _ if is_recorded(block):
                    turn.add_record(*self._content.texts(block))
                case _:
                    turn.add_texts(self._content.texts(block))

    def _blocks(self, message: Fields) -> Iterator[Fields]:
        """Applies the changes to the tools, and yields the other blocks."""
        for block in blocks_in(message, "content"):
            if block.string("type") in CHANGES:
                self._tools.change(block)
                continue
            if block.string("type") == "compaction":
                for change in block.items("tool_changes"):
                    self._tools.change(Fields(*change))
            yield block
