"""Encodes a long text a slice at a time, with the ids that it would get in one piece.

A tokenizer takes some 130 bytes of memory for each byte of text, and cannot be interrupted. A text
is cut at the end of a word, and only where the tokenizer itself shows that the cut changes nothing:
what follows leaves the tokens before it as they are, and they are the same from near and from far.
"""

import re
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from tokenwire.errors import TooLargeError
from tokenwire_server.tokenizers.base import Span, Tokenizer
from tokenwire_server.work import borrowed, charge, stop_if_abandoned

SLICE = 1 << 16
"""In characters. A text of up to twice as many is encoded whole."""
LONGEST_RUN = 1 << 21
_CONTEXT = 512  # Characters on each side of a cut. Longer than any token.
_TRIES = 16
_WORD_END = re.compile(r"(?<=\w)\W|(?<=\S)\s")
_COST, _COST_WITH_SPANS = 130, 600  # Bytes of memory for a byte of text.
_IDS_AT_ONCE = 1 << 16

Token = TypeVar("Token", int, tuple[int, int, int])
"""An id, or an id with its start and its end."""


@dataclass(slots=True)
class Slice(Generic[Token]):
    start: int
    """Where the encoded text began. For context, that is some characters before the slice."""
    end: int
    skipped: int
    """How many tokens those characters took."""
    ids: list[Token]


def slices(
    text: str, encode: Callable[[int, int], list[Token]], cost: int = _COST
) -> Iterator[Slice[Token]]:
    """`encode` gives the tokens of the text between two positions, as if that were all of it."""
    held: tuple[Slice[Token], list[Token]] | None = None  # Kept back until the next agrees.
    head: list[Token] = []
    start = end = 0
    while True:
        end, ids, context = _next_cut(text, encode, start, end + SLICE, cost)
        if ids[: len(head)] == head:
            if held:
                yield held[0]
            held = Slice(start, end, len(head), ids[len(head) :]), head
            start, head = end - _CONTEXT, context
            if end == len(text):
                yield held[0]
                return
        elif held:
            start, head = held[0].start, held[1]
            held, end = None, end - SLICE
        else:
            raise _too_long()


def _next_cut(
    text: str, encode: Callable[[int, int], list[Token]], start: int, low: int, cost: int
) -> tuple[int, list[Token], list[Token]]:
    """The cut, the ids from `start` up to it, and those of the context before it."""

    def encode_to(end: int) -> list[Token]:
        with borrowed(len(text[start:end].encode()) * cost):
            return encode(start, end)

    for region in range(low, len(text) - SLICE, SLICE):
        stop_if_abandoned()
        if region - start > LONGEST_RUN:
            raise _too_long()
        for found in islice(_WORD_END.finditer(text, region, region + SLICE), _TRIES):
            cut = found.start()
            context = encode(cut - _CONTEXT, cut)
            if encode(cut - _CONTEXT, cut + _CONTEXT)[: len(context)] == context:
                if (ids := encode_to(cut))[-2:] == context[-2:]:
                    return cut, ids, context
                break
    return len(text), encode_to(len(text)), []


def _too_long() -> TooLargeError:
    return TooLargeError(
        f"has over {LONGEST_RUN} characters in a row with no end of a word among them",
        numbers={"limit": LONGEST_RUN},
    )


def text_slices(tokenizer: Tokenizer, text: str, parse_special: bool) -> Iterator[Slice[int]]:
    """Adds no special token."""
    return slices(
        text,
        lambda a, b: tokenizer.encode(text[a:b], add_special=False, parse_special=parse_special),
    )


def encode(
    tokenizer: Tokenizer,
    text: str,
    *,
    add_special: bool,
    parse_special: bool,
    with_spans: bool = False,
) -> Iterator[tuple[list[int], list[Span]]]:
    """The ids of `Tokenizer.encode` and, on request, its `spans`, in slices."""
    if len(text) <= 2 * SLICE:
        options = {"add_special": add_special, "parse_special": parse_special}
        yield (
            tokenizer.encode(text, **options),
            tokenizer.spans(text, **options) if with_spans else [],
        )
        return
    before, after = tokenizer.wrapping if add_special else ([], [])
    yield before, [(0, 0)] * len(before) * with_spans
    if with_spans:
        for part in slices(
            text, partial(_located, tokenizer, text, parse_special), _COST_WITH_SPANS
        ):
            yield [token[0] for token in part.ids], [token[1:] for token in part.ids]
    else:
        yield from ((part.ids, []) for part in text_slices(tokenizer, text, parse_special))
    yield after, [(len(text), len(text))] * len(after) * with_spans


def _located(
    tokenizer: Tokenizer, text: str, parse_special: bool, start: int, end: int
) -> list[tuple[int, int, int]]:
    """A cut that keeps the ids can still split an unknown word, which only its span shows."""
    options = {"add_special": False, "parse_special": parse_special}
    ids, spans = (
        tokenizer.encode(text[start:end], **options),
        tokenizer.spans(text[start:end], **options),
    )
    return [(token_id, start + a, start + b) for token_id, (a, b) in zip(ids, spans, strict=True)]


def joined(parts: Iterator[list[int]]) -> list[int]:
    packed = array("i")
    for ids in parts:
        charge(len(ids) * 16)
        packed.extend(ids)
    return as_list(packed)


def as_list(ids: "array[int]") -> list[int]:
    """In a long list, equal ids share one object, which takes a fifth of the memory."""
    if len(ids) <= _IDS_AT_ONCE * 4:
        return ids.tolist()
    shared, result = _Shared(), list[int]()
    for start in range(0, len(ids), _IDS_AT_ONCE):
        result += map(shared.__getitem__, ids[start : start + _IDS_AT_ONCE])
    return result


class _Shared(dict[int, int]):
    def __missing__(self, token_id: int) -> int:
        return self.setdefault(token_id, token_id)
