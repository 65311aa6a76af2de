"""Builds a request's messages and tools, and remembers where in the body each came from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenwire.v1.conversation_pb2 import ContentPart, Message, Tool, ToolCall
from tokenwire_server.gateway.translate.tool_list import ListedTool

_ELEMENT = re.compile(r"(messages|tools)\[(\d+)\]")


class ImageContent(NamedTuple):
    part: ContentPart
    path: str


Content = str | ImageContent


@dataclass
class AssistantMessage:
    """An assistant's thoughts, texts and calls, which the APIs send one by one."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    later_texts: list[str] = field(default_factory=list)
    """Texts that came after a call. They are joined to the last of `texts`."""
    last_records: int = 0
    """How many of the last texts are records of a hosted tool's work."""

    def add_texts(self, texts: Iterable[str]) -> None:
        (self.later_texts if self.calls else self.texts).extend(texts)
        self.last_records = 0

    def add_record(self, text: str) -> None:
        """A hosted tool works in the middle of a turn, so its record does not end one."""
        if self.calls:
            self.later_texts.append(f"\n{text}\n")
        else:
            self.texts.append(text)
            self.last_records += 1

    @property
    def is_finished(self) -> bool:
        return bool(self.texts) and not self.calls and not self.last_records


class RequestBuilder:
    def __init__(self, names: Mapping[str, str]) -> None:
        """`names` maps the start of a proto field's path to the body's name for that field."""
        self.tools: list[Tool] = []
        self._messages: list[Message | AssistantMessage] = []
        self._names = names
        self._origins: dict[str, list[str]] = {"messages": [], "tools": []}
        self._image_origins: dict[str, str] = {}

    def offer(self, tools: Iterable[ListedTool]) -> None:
        for listed in tools:
            self.tools.append(listed.tool)
            self._origins["tools"].append(listed.path)

    def add(
        self, role: str, content: Sequence[Content], path: str, call_id: str | None = None
    ) -> None:
        for index, item in enumerate(content):
            if isinstance(item, ImageContent):
                self._image_origins[f"messages[{len(self._messages)}].parts[{index}]"] = item.path
        self._append(_with_content(Message(role=role, tool_call_id=call_id), content), path)

    def new_assistant_message(self, path: str) -> AssistantMessage:
        self._append(message := AssistantMessage(), path)
        return message

    def assistant_message(self, path: str, continues: bool = True) -> AssistantMessage:
        """The last message if it is the assistant's, and otherwise a new one.

        With `continues` false, a last message that is finished does not count.
        """
        last = self._messages[-1] if self._messages else None
        if isinstance(last, AssistantMessage) and (continues or not last.is_finished):
            return last
        return self.new_assistant_message(path)

    def messages(self) -> list[Message]:
        """Call it when the history has been read."""
        self._hand_over_last_records()
        return [item if isinstance(item, Message) else _as_proto(item) for item in self._messages]

    def name_in_body(self, field: str) -> str:
        """Translates the proto field that an error names into the field that the caller sent."""
        if field in self._image_origins:
            return self._image_origins[field]
        if found := _ELEMENT.match(field):
            return self._origins[found[1]][int(found[2])]
        names = (name for prefix, name in self._names.items() if field.startswith(prefix))
        return next(names, field.removeprefix("sampling."))

    def _hand_over_last_records(self) -> None:
        """A history that ends in a hosted tool's work asks for an answer to that work.

        A model answers a user. It would take its own turn for ended, or its format would refuse it.
        """
        last = self._messages[-1] if self._messages else None
        if not isinstance(last, AssistantMessage) or last.calls or not last.last_records:
            return
        path, records = self._origins["messages"][-1], last.texts[-last.last_records :]
        del last.texts[-last.last_records :]
        if not (last.texts or any(last.thoughts)):
            del self._messages[-1], self._origins["messages"][-1]
        self.add("user", records, path)

    def _append(self, message: Message | AssistantMessage, path: str) -> None:
        self._messages.append(message)
        self._origins["messages"].append(path)


def _as_proto(turn: AssistantMessage) -> Message:
    message = Message(
        role="assistant", reasoning="".join(turn.thoughts) or None, tool_calls=turn.calls
    )
    return _with_content(message, [*turn.texts[:-1], "".join(turn.texts[-1:] + turn.later_texts)])


def _with_content(message: Message, content: Sequence[Content]) -> Message:
    """One text is given as a string, so that the prompt is that of Chat Completions."""
    match content:
        case []:
            message.content = ""
        case [str(text)]:
            message.content = text
        case _:
            message.parts.extend(
                ContentPart(text=item) if isinstance(item, str) else item.part for item in content
            )
    return message
