"""Builds a request's messages and tools, and remembers where in the body each came from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenwire.v1.conversation_pb2 import ContentPart, Message, Tool, ToolCall

_ELEMENT = re.compile(r"(messages|tools)\[(\d+)\]")


class Picture(NamedTuple):
    part: ContentPart
    path: str


Content = str | Picture


@dataclass
class AssistantMessage:
    """An assistant's thoughts, texts and calls, which the APIs send one by one."""

    thoughts: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    later_texts: list[str] = field(default_factory=list)
    """The rest of a text that calls interrupted."""

    def add_texts(self, texts: Iterable[str]) -> None:
        (self.later_texts if self.calls else self.texts).extend(texts)


class RequestBuilder:
    def __init__(self, names: Mapping[str, str]) -> None:
        """`names` gives the body's name for each start of a proto field that it calls otherwise."""
        self.tools: list[Tool] = []
        self._messages: list[Message | AssistantMessage] = []
        self._names = names
        self._origins: dict[str, list[str]] = {"messages": [], "tools": []}
        self._picture_origins: dict[str, str] = {}

    def add_tool(self, tool: Tool, path: str) -> None:
        self.tools.append(tool)
        self._origins["tools"].append(path)

    def add(
        self, role: str, content: Sequence[Content], path: str, call_id: str | None = None
    ) -> None:
        for index, own in enumerate(content):
            if isinstance(own, Picture):
                self._picture_origins[f"messages[{len(self._messages)}].parts[{index}]"] = own.path
        self._append(_with_content(Message(role=role, tool_call_id=call_id), content), path)

    def turn(self, path: str, continues: bool = True) -> AssistantMessage:
        """The assistant's turn that is last, or a new one. One with calls is always continued."""
        last = self._messages[-1] if self._messages else None
        if not isinstance(last, AssistantMessage) or not (
            continues or last.calls or not last.texts
        ):
            self._append(last := AssistantMessage(), path)
        return last

    def messages(self) -> list[Message]:
        return [own if isinstance(own, Message) else _message(own) for own in self._messages]

    def name_in_body(self, field: str) -> str:
        if field in self._picture_origins:
            return self._picture_origins[field]
        if found := _ELEMENT.match(field):
            return self._origins[found[1]][int(found[2])]
        own = next((name for start, name in self._names.items() if field.startswith(start)), None)
        return own or field.removeprefix("sampling.")

    def _append(self, message: Message | AssistantMessage, path: str) -> None:
        self._messages.append(message)
        self._origins["messages"].append(path)


def _message(turn: AssistantMessage) -> Message:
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
                ContentPart(text=own) if isinstance(own, str) else own.part for own in content
            )
    return message
