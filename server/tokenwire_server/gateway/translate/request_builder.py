"""Builds a request's messages and tools, and remembers where in the body each came from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tokenwire.v1.conversation_pb2 import ContentPart, Message, Tool, ToolCall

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

    def add_texts(self, texts: Iterable[str]) -> None:
        (self.later_texts if self.calls else self.texts).extend(texts)


class RequestBuilder:
    def __init__(self, names: Mapping[str, str]) -> None:
        """`names` maps the start of a proto field's path to the body's name for that field."""
        self.tools: list[Tool] = []
        self._messages: list[Message | AssistantMessage] = []
        self._names = names
        self._origins: dict[str, list[str]] = {"messages": [], "tools": []}
        self._image_origins: dict[str, str] = {}

    def add_tool(self, tool: Tool, path: str) -> None:
        self.tools.append(tool)
        self._origins["tools"].append(path)

    def add(
        self, role: str, content: Sequence[Content], path: str, call_id: str | None = None
    ) -> None:
        for index, item in enumerate(content):
            if isinstance(item, ImageContent):
                self._image_origins[f"messages[{len(self._messages)}].parts[{index}]"] = item.path
        self._append(_with_content(Message(role=role, tool_call_id=call_id), content), path)

    def assistant_message(self, path: str, continues: bool = True) -> AssistantMessage:
        """The last message if it is the assistant's, and otherwise a new one.

        With `continues` false, a last message that has text and no calls counts as finished.
        """
        last = self._messages[-1] if self._messages else None
        if not isinstance(last, AssistantMessage) or not (
            continues or last.calls or not last.texts
        ):
            self._append(last := AssistantMessage(), path)
        return last

    def messages(self) -> list[Message]:
        return [item if isinstance(item, Message) else _as_proto(item) for item in self._messages]

    def name_in_body(self, field: str) -> str:
        """Translates the proto field that an error names into the field that the caller sent."""
        if field in self._image_origins:
            return self._image_origins[field]
        if found := _ELEMENT.match(field):
            return self._origins[found[1]][int(found[2])]
        names = (name for prefix, name in self._names.items() if field.startswith(prefix))
        return next(names, field.removeprefix("sampling."))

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
