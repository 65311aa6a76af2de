"""Keeps the ids that a model sampled for earlier turns, in place of a new encoding of their text.

One text has many tokenizations, and a model does not always sample the encoder's. Ids are compared
by their spelling, in which a control token differs from the text that looks like it.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.conversation import Conversation, Message, Text
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.base import Renderer
from tokenwire_server.tokenizers.base import Tokenizer

_CONTROL = b"\xff"  # Never part of UTF-8 text.
_CONTROL_DIGITS = bytes.maketrans(b"01234567", bytes(range(0xF5, 0xFD)))  # Nor are these.
_TURN_END = re.compile(rb"\s*(\xff|\Z)")
_LANDMARK = b"TOKENWIRETURN"


def build_prompt(conversation: Conversation, renderer: Renderer, tokenizer: Tokenizer) -> Prompt:
    prompt = renderer.render(conversation)
    if not any(message.token_ids for message in conversation.messages):
        return prompt
    spliced = _Splicer(tokenizer, prompt.ids).splice(conversation, renderer)
    return replace(spliced, unplaced=prompt.unplaced)


class _Splicer:
    def __init__(self, tokenizer: Tokenizer, ids: list[int]) -> None:
        self._tokenizer = tokenizer
        self._controls = tokenizer.special_ids | set(tokenizer.added_tokens.values())
        self._ids = ids
        pieces = self._pieces(ids)
        self._spelled = b"".join(pieces)
        self._starts = [0, *accumulate(map(len, pieces))]

    def splice(self, conversation: Conversation, renderer: Renderer) -> Prompt:
        prompt = Prompt([])
        position = 0
        windows = self._windows(conversation, renderer)
        for index, message in enumerate(conversation.messages):
            if not message.token_ids:
                continue
            spelled = self._spell(message.token_ids)
            low, high = windows[index]
            start = self._find(spelled, max(low, position), high)
            # The ids must hold all of the message, or text was added to it since.
            plain = b"".join(self._tokenizer.pieces[token_id] for token_id in message.token_ids)
            whole = all(
                text.strip().encode() in plain for text in (*message.texts, message.reasoning or "")
            )
            # Byte tokens could otherwise imitate the way that control tokens are spelled here.
            whole = whole and _CONTROL not in plain
            before = self._slice(position, start) if whole and spelled and start >= 0 else None
            end = start + len(spelled)
            if (
                before is None
                or self._slice(end, self._starts[bisect_left(self._starts, end)]) is None
            ):
                prompt.reencoded.append(index)
                continue
            prompt.ids += before
            prompt.ids += message.token_ids
            prompt.kept.append(index)
            position = end
        prompt.ids += self._slice(position, len(self._spelled)) or []
        return prompt

    def _find(self, spelled: bytes, low: int, high: int) -> int:
        """Finds a turn's spelling where a turn can end: before a control token or the end.

        Otherwise a reply that was cut off after "a" would match the header "assistant".
        """
        while (start := self._spelled.find(spelled, low, high + len(spelled))) >= 0:
            if spelled.endswith(_CONTROL) or _TURN_END.match(self._spelled, start + len(spelled)):
                break
            low = start + 1
        return start

    def _windows(self, conversation: Conversation, renderer: Renderer) -> list[tuple[int, int]]:
        """For each turn, the offsets between which it can start.

        A second rendering puts a landmark in each user and tool message. Counting the control
        tokens before it finds the message in the real prompt, whatever the landmark disturbed.
        """
        messages = [
            _with_landmark(message, index) if message.role in ("user", "tool") else message
            for index, message in enumerate(conversation.messages)
        ]
        try:
            marked = self._spell(renderer.render(replace(conversation, messages=messages)).ids)
        except InvalidRequestError:
            return [(1, 0)] * len(messages)
        controls = [s for s, i in zip(self._starts, self._ids, strict=False) if i in self._controls]
        controls.append(len(self._spelled))
        starts: dict[int, int] = {}  # The control tokens around each landmarked message's text.
        ends: dict[int, int] = {}
        count = 0
        for section in marked.split(_LANDMARK):
            if (number := section[:8].partition(b"X")[0]).isdigit():
                after = min(count, len(controls) - 1)
                starts[int(number)], ends[int(number)] = (
                    controls[max(after - 1, 0)],
                    controls[after],
                )
            count += section.count(_CONTROL) // 2
        lows = accumulate((ends.get(index, 0) for index in range(len(messages))), max)
        highs = accumulate(
            (starts.get(i, len(self._spelled)) for i in reversed(range(len(messages)))), min
        )
        return list(zip(lows, reversed(list(highs)), strict=True))

    def _slice(self, start: int, end: int) -> list[int] | None:
        """The prompt's ids between two offsets. A token that either one cuts is encoded anew."""
        first, last = bisect_left(self._starts, start), bisect_right(self._starts, end) - 1
        if first > last:
            return self._encode(self._spelled[start:end])
        head = self._encode(self._spelled[start : self._starts[first]])
        tail = self._encode(self._spelled[self._starts[last] : end])
        return None if head is None or tail is None else head + self._ids[first:last] + tail

    def _encode(self, fragment: bytes) -> list[int] | None:
        ids = self._tokenizer.encode_text(fragment.decode(errors="ignore")) if fragment else []
        return next((own for own in (ids, ids[1:]) if self._spell(own) == fragment), None)

    def _spell(self, ids: Sequence[int]) -> bytes:
        return b"".join(self._pieces(ids))

    def _pieces(self, ids: Sequence[int]) -> list[bytes]:
        pieces, controls = self._tokenizer.pieces, self._controls
        return [_control_spelling(i) if i in controls else pieces[i] for i in ids]


def _with_landmark(message: Message, index: int) -> Message:
    text = f"{''.join(message.texts)}{_LANDMARK.decode()}{index}X"
    return replace(message, content=[*message.images, Text(text)] if message.images else text)


def _control_spelling(token_id: int) -> bytes:
    return _CONTROL + (b"%o" % token_id).translate(_CONTROL_DIGITS) + _CONTROL
