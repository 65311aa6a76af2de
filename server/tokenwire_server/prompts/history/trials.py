"""Finds out what a format can show, by rendering samples in which each text is a label."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from tokenwire_server.chat.conversation import INSTRUCTION_ROLES, Conversation, Message
from tokenwire_server.chat.probes import PROBE_TOOL, PROBE_USER, SampleRenderer, probe_call

Outline = tuple[str, ...]
"""The kinds of a history's messages. A kind is a role, `CALLS` or `RESULT`."""
CALLS = "calls"
"""An assistant's message whose calls the format itself writes."""
RESULT = "result"
"""A tool's message that answers such a call. Any other has the kind "tool"."""
_LABEL = re.compile(r"probe-(?:\d+-text|value-\d+)")


def label(number: int) -> str:
    return f"probe-{number}-text"


def sample(outline: Outline, first: int = 0) -> list[Message]:
    """The labels are numbered from `first`. A result answers the call just before it."""
    messages = []
    for number, kind in enumerate(outline, first):
        if kind == CALLS:
            messages.append(Message("assistant", "", calls=[probe_call(number)]))
        elif kind in (RESULT, "tool"):
            call = probe_call(number - 1 if kind == RESULT else number)
            messages.append(Message("tool", label(number), call_id=call.id))
        else:
            messages.append(Message(kind, label(number)))
    return messages


def labels_of(messages: Sequence[Message]) -> list[str]:
    """Those of the texts and calls, in order. A format may drop reasoning, so it has none here."""
    parts = (
        part
        for message in messages
        for part in (*message.texts, *(call.arguments_text for call in message.calls))
    )
    return _LABEL.findall("\n".join(parts))


class Trials:
    """The samples for requests with tools, or for those without: a format may treat them apart."""

    def __init__(self, write: SampleRenderer[str], with_tools: bool) -> None:
        self._write = write
        self._options = Conversation((), [PROBE_TOOL] if with_tools else [])

    def text(self, messages: Sequence[Message]) -> str:
        """The prompt, or nothing if the format refuses the sample."""
        is_asking = messages[-1].role != "assistant"
        return self._write(
            replace(self._options, messages=messages, add_generation_prompt=is_asking)
        )

    def shows(self, messages: Sequence[Message]) -> bool:
        text = self.text(messages)
        return bool(text) and all(part in text for part in labels_of(messages))

    def keeps_tools(self, messages: Sequence[Message]) -> bool:
        """Some formats declare the tools only in a user's turn."""
        declared = PROBE_TOOL.description or ""
        return declared in self.text(messages) or declared not in self.text([PROBE_USER])

    def shows_in_order(self, messages: Sequence[Message]) -> bool:
        """A leading instruction may stand anywhere."""
        if not (text := self.text(messages)):
            return False
        places = [text.find(part) for part in labels_of(messages)]
        ordered = places[leading_instructions(messages) :]
        return -1 not in places and ordered == sorted(ordered)

    @cached_property
    def empty_answer(self) -> str:
        """The text of an assistant who says nothing: a space, if the format demands some text."""
        empty, blank = (
            self.text([PROBE_USER, Message("assistant", text), PROBE_USER]) for text in ("", " ")
        )
        return " " if blank and not empty else ""

    @cached_property
    def shows_names(self) -> bool:
        return self.text([replace(PROBE_USER, name="probe")]) != self.text([PROBE_USER])

    def start_alike(self, first: Sequence[Message], second: Sequence[Message], last: str) -> bool:
        """Whether the two prompts are the same up to the label `last`."""
        start, found, _ = self.text(first).partition(last)
        return bool(found) and self.text(second).startswith(start + last)


def leading_instructions(messages: Sequence[Message]) -> int:
    """How many system and developer messages the history begins with."""
    others = (n for n, message in enumerate(messages) if message.role not in INSTRUCTION_ROLES)
    return next(others, len(messages))
