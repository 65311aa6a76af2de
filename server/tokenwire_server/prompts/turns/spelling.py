"""Ids as the bytes that they spell, so that two tokenizations of one text can be compared.

A control token is spelled with bytes that UTF-8 never has, so no text can pass for one.
"""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import control_ids
from tokenwire_server.work import charge

_AT_ONCE = 1 << 16
OPEN = b"\xfe"
CONTROL = re.compile(rb"(\xfe[\xf5-\xfc]+\xff)")
_DIGITS = bytes.maketrans(b"01234567", bytes(range(0xF5, 0xFD)))
_NEVER_IN_TEXT = re.compile(rb"[\xf5-\xff]")


class Speller(dict[int, bytes]):
    """Each id's spelling, filled as ids are asked for."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.controls = control_ids(tokenizer)

    def __missing__(self, token_id: int) -> bytes:
        if token_id in self.controls:
            spelling = OPEN + (b"%o" % token_id).translate(_DIGITS) + b"\xff"
        else:  # Byte tokens could otherwise imitate a control token.
            spelling = _NEVER_IN_TEXT.sub(b"\xc0", self.tokenizer.pieces[token_id])
        self[token_id] = spelling
        return spelling

    def spell(self, ids: Sequence[int]) -> bytes:
        parts = []
        for start in range(0, len(ids), _AT_ONCE):
            parts.append(b"".join(map(self.__getitem__, ids[start : start + _AT_ONCE])))
            charge(4 * len(parts[-1]))
        return b"".join(parts)


class Spelled:
    """A prompt, addressed by offsets into its spelling."""

    def __init__(self, speller: Speller, ids: Sequence[int]) -> None:
        self.ids = ids
        self.text = speller.spell(ids)
        self._speller = speller

    @cached_property
    def _starts(self) -> Sequence[int]:
        charge(len(self.ids) * 32)  # With the copies that are made of the ids.
        starts = array("q", [0])
        for start in range(0, len(self.ids), _AT_ONCE):
            pieces = map(self._speller.__getitem__, self.ids[start : start + _AT_ONCE])
            starts.extend(accumulate(map(len, pieces), initial=starts.pop()))
        return starts

    def ids_before(self, offset: int, count: int) -> Sequence[int]:
        end = bisect_right(self._starts, offset) - 1
        return self.ids[max(end - count, 0) : end]

    def token_end(self, offset: int) -> int:
        """The first boundary between tokens that is not before the offset."""
        return self._starts[bisect_left(self._starts, offset)]

    def positions(self, start: int, end: int) -> range:
        """The tokens between two offsets. One that has only white space inside is left out."""
        starts = self._starts
        first, last = bisect_left(starts, start), bisect_right(starts, end) - 1
        first -= bool(self.text[start : min(starts[first], end)].strip())
        last += bool(self.text[max(starts[last], start) : end].strip())
        return range(first, max(first, last))

    def between(self, start: int, end: int, before_turn: bool = False) -> list[int] | None:
        """The ids between two offsets. A token that either one cuts is encoded anew."""
        starts = self._starts
        first, last = bisect_left(starts, start), bisect_right(starts, end) - 1
        # White space is split otherwise at the end of a prompt, which is where a turn began.
        content_end = start + len(self.text[start:end].rstrip())
        last = min(last, bisect_right(starts, content_end) - 1) if before_turn else last
        if first > last:
            return self._encode(self.text[start:end])
        head = self._encode(self.text[start : starts[first]])
        tail = self._encode(self.text[starts[last] : end])
        return None if head is None or tail is None else [*head, *self.ids[first:last], *tail]

    def _encode(self, fragment: bytes) -> list[int] | None:
        speller = self._speller
        ids = speller.tokenizer.encode_text(fragment.decode(errors="ignore")) if fragment else []
        return next((run for run in (ids, ids[1:]) if speller.spell(run) == fragment), None)
