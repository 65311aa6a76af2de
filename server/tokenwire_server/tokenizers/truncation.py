"""Cuts a text to a budget of tokens."""

from tokenwire.errors import InvalidRequestError
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.slicing import SLICE, text_slices


def truncate(
    tokenizer: Tokenizer, text: str, budget: int, *, add_special: bool, parse_special: bool
) -> str:
    """Returns the start of `text`, up to a token's end, that encodes to at most `budget` tokens."""
    overhead = len(tokenizer.encode("", add_special=add_special, parse_special=parse_special))
    if overhead > budget:
        raise InvalidRequestError(
            f"is {budget}, but the added special tokens alone take {overhead}",
            field="max_tokens",
            numbers={"value": budget, "minimum": overhead},
        )
    room = budget - overhead
    if len(text) > 2 * SLICE:
        return _truncate_long(tokenizer, text, room, parse_special)
    return _cut(tokenizer, text, room, parse_special)


def _truncate_long(tokenizer: Tokenizer, text: str, room: int, parse_special: bool) -> str:
    """Only the slice in which the budget runs out is looked at closely."""
    for part in text_slices(tokenizer, text, parse_special):
        if len(part.ids) > room:
            last = _cut(tokenizer, text[part.start : part.end], part.skipped + room, parse_special)
            return text[: part.start] + last
        room -= len(part.ids)
    return text


def _cut(tokenizer: Tokenizer, text: str, room: int, parse_special: bool) -> str:
    # A cut text may encode differently at its end, so check, and cut again if need be.
    while (
        len(spans := tokenizer.spans(text, add_special=False, parse_special=parse_special)) > room
    ):
        end = min(spans[room - 1][1], spans[room][0]) if room else 0
        text = text[: min(end, len(text) - 1)]
    return text
