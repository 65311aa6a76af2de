"""Tells the control tokens that a template wrote from those that a caller's text spells.

A rendered prompt is one string, so the guard renders a second time, with the brackets in every
caller's string swapped for stand-in characters. A marker that is still there is the template's
own. That holds however the template joins, trims or edits the strings, which a search for whole
markers beforehand would miss.
"""

import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Call, Conversation, Function, Message, TextPart
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.spellings import (
    Spellings,
    longest_match_pattern,
    spells_any,
    split,
)

# Rare ideographs: printable and caseless, so that repr, lower and trim leave them alone.
_STAND_INS = range(0x20000, 0x2A6D7)
_ESCAPED_PAIR = re.compile(r"\\ud8[0-9a-f]{2}\\ud[c-f][0-9a-f]{2}")
_TAG = re.compile(r"</?\w+>|\[/?\w+\]")


class MarkerGuard:
    def __init__(
        self,
        tokenizer: Tokenizer,
        controls: Spellings,
        literals: Collection[str],
        image_tokens: Collection[str],
    ) -> None:
        self.controls = controls.pattern
        # The mask leaves alone the tags that the template looks for, unless a control has them.
        spelled = "\0".join(controls.ids)
        tags = {tag for text in literals for tag in _TAG.findall(text) if tag not in spelled}
        self.visible = longest_match_pattern(tags)
        # Templates read markers such as </think> in assistant and system text.
        not_special = controls.ids.keys() - tokenizer.special_tokens.keys() - {*image_tokens}
        self.visible_if_trusted = longest_match_pattern(tags | not_special)
        starts = {marker[:end] for marker in controls.ids for end in range(1, len(marker))}
        longest = max(map(len, starts), default=0)
        # True if the template writes the start of a marker, which a caller's text could complete.
        self.builds_markers = any(
            text[-length:] in starts for text in literals for length in range(1, longest + 1)
        )

    def split(
        self, conversation: Conversation, text: str, render: Callable[[Conversation], str]
    ) -> list[str]:
        """Splits the rendered `text`: texts at even positions, and true controls at odd ones."""
        parts = split(self.controls, text)
        mask = Mask(self, text, set(parts[1::2]))
        masked = mask.conversation(conversation)
        if not mask.stand_ins:
            return parts
        masked_parts = split(self.controls, render(masked))
        if masked_parts[1::2] == parts[1::2] and not mask.hid_a_marker:
            return parts
        masked_parts[::2] = map(mask.restore, masked_parts[::2])
        return masked_parts


class Mask:
    """Swaps the brackets of a prompt's `markers` for characters that the prompt does not have."""

    def __init__(self, guard: MarkerGuard, prompt: str, markers: set[str]) -> None:
        self._guard = guard
        self._brackets = {marker[0] for marker in markers}
        # A template that writes '<' + key + '>' also lets a caller supply a marker's middle or end.
        self._completable = "\0".join(sorted(markers)) if guard.builds_markers else ""
        self._brackets |= {marker[-1] for marker in markers if guard.builds_markers}
        self._unused = _unused_characters(prompt)
        self.stand_ins: dict[str, str] = {}
        self.hid_a_marker = False

    @property
    def rule(self) -> object:
        """Two masks with equal rules and stand-ins hide every text alike."""
        return self._brackets, self._completable

    def conversation(self, conversation: Conversation) -> Conversation:
        tools = [
            Function(
                self._data(t.name), self._data(t.description), self._data(t.parameters), t.strict
            )
            for t in conversation.tools
        ]
        return replace(
            conversation,
            messages=[self._message(message) for message in conversation.messages],
            tools=tools,
            # An option such as "high" may rightly pick a control token, so it stays whole.
            variables={k: self._data(v, whole=True) for k, v in conversation.variables.items()},
        )

    def restore(self, text: str) -> str:
        for character, stand_in in self.stand_ins.items():
            text = text.replace(stand_in, character)
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1])
        return text

    def _message(self, message: Message) -> Message:
        trusted = message.role not in ("user", "tool")
        calls = [
            Call(*(self._data(v) for v in (c.id, c.name, c.arguments, c.arguments_text)))
            for c in message.calls
        ]
        return Message(
            message.role,
            self._data(message.content, trusted),
            message.name and self._data(message.name),
            calls,
            message.call_id and self._data(message.call_id),
            message.reasoning and self._data(message.reasoning, trusted),
            calls_writer=message.calls_writer,
        )

    def _data(self, value: Any, trusted: bool = False, whole: bool = False) -> Any:
        if isinstance(value, str):
            return self._text(value, trusted, whole)
        if isinstance(value, TextPart):
            return TextPart(self._text(value.text, trusted, whole))
        if isinstance(value, list):
            return [self._data(item, trusted, whole) for item in value]
        if isinstance(value, dict):
            return {
                self._data(k, trusted, whole): self._data(v, trusted, whole)
                for k, v in value.items()
            }
        return value

    def _text(self, text: str, trusted: bool, whole: bool) -> str:
        if any(map(text.__contains__, self._brackets)):
            visible = self._guard.visible_if_trusted if trusted else self._guard.visible
            parts = split(visible, text)
            parts[::2] = map(self._hide_brackets, parts[::2])
            return "".join(parts)
        if self._completable and not whole and (core := text.strip()) and core in self._completable:
            return text.replace(core[0], self._stand_in(core[0]), 1)
        return text

    def _hide_brackets(self, text: str) -> str:
        self.hid_a_marker = self.hid_a_marker or spells_any(self._guard.controls, text)
        for bracket in self._brackets:
            if bracket in text:
                text = text.replace(bracket, self._stand_in(bracket))
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self.stand_ins:
            self.stand_ins[character] = next(self._unused)
        return self.stand_ins[character]


def _unused_characters(text: str) -> Iterator[str]:
    """Unused also as JSON escapes, since a template may write a stand-in that way."""
    present: Collection[str] = text
    if "\\ud8" in text:
        present = {*text, *(json.loads(f'"{pair}"') for pair in _ESCAPED_PAIR.findall(text))}
    for character in map(chr, _STAND_INS):
        if character not in present:
            yield character
        elif present is text:
            present = set(text)
    raise InvalidRequestError("uses every character of CJK Extension B", field="messages")
