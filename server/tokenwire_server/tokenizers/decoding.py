"""Ids to text, one at a time. Decoding only ever appends, and never fails."""

from codecs import utf_8_decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Protocol

PieceOf = Callable[[int], bytes | None]


class Decoder(Protocol):
    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""

    def flush(self) -> str:
        """Ends the sequence. Returns U+FFFD if it ended inside a character."""


def decode(decoder: Decoder, token_ids: Iterable[int]) -> str:
    if type(decoder) is PieceDecoder:
        return decoder.push_all(token_ids)
    return "".join(map(decoder.push, token_ids))


class PieceTable(dict[int, bytes]):
    """Filled as ids are asked for, which keeps start-up quick for large vocabularies."""

    def __init__(self, piece: PieceOf, size: int) -> None:
        self._piece = piece
        self._size = size

    def __missing__(self, token_id: int) -> bytes:
        if not 0 <= token_id < self._size:
            return b""
        piece = self[token_id] = self._piece(token_id) or b""
        return piece


class PieceDecoder:
    def __init__(
        self,
        pieces: Mapping[int, bytes],
        opening_piece: PieceOf,
        skipped: frozenset[int],
        context: Sequence[int],
    ) -> None:
        self._pieces = pieces
        self._opening_piece = opening_piece
        self._skipped = skipped
        # An unfinished character has at most three bytes, so the context's tail is enough.
        tail = b""
        for token_id in reversed(context):
            if token_id not in skipped:
                tail = pieces[token_id] + tail
                if len(tail) >= 3:
                    break
        self._at_start = not tail
        self._unfinished = tail[utf_8_decode(tail, "replace", False)[1] :]

    def push(self, token_id: int) -> str:
        if token_id in self._skipped:
            return ""
        data = self._pieces[token_id]
        if self._at_start and data:
            self._at_start = False
            data = self._opening_piece(token_id) or b""
        data = self._unfinished + data
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def push_all(self, token_ids: Iterable[int]) -> str:
        """The same as a `push` for each, several times faster."""
        rest, opening = filterfalse(self._skipped.__contains__, token_ids), ""
        while self._at_start and (token_id := next(rest, None)) is not None:
            opening += self.push(token_id)
        data = self._unfinished + b"".join(map(self._pieces.__getitem__, rest))
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return opening + text

    def flush(self) -> str:
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
