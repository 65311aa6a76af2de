"""Finds the spellings of tokens in text."""

import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from os.path import commonprefix

import regex

from tokenwire.errors import TooLargeError
from tokenwire_server.work import charge

MAX_MARKERS = 500_000
_LONG_TEXT = 1 << 20


def longest_match_pattern(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest word at a position, at a cost that does not grow with their number."""
    ordered = sorted(set(words) - {""})
    # Anchored, a pattern that never matches is not tried at every position.
    return re.compile(f"({_trie(ordered)})" if ordered else r"\A((?!))")


def split(pattern: re.Pattern[str], text: str) -> list[str]:
    """`pattern.split`, for a text that may be so long that other threads must run meanwhile."""
    if len(text) < _LONG_TEXT:
        return pattern.split(text)
    parts: list[str] = regex.split(pattern.pattern, text, MAX_MARKERS, concurrent=True)
    if len(parts) > 2 * MAX_MARKERS:
        raise TooLargeError(
            f"spells {MAX_MARKERS} control tokens or more", numbers={"limit": MAX_MARKERS}
        )
    charge(len(parts) * 64)
    return parts


def spells_any(pattern: re.Pattern[str], text: str) -> bool:
    if len(text) < _LONG_TEXT:
        return bool(pattern.search(text))
    return bool(regex.search(pattern.pattern, text, concurrent=True))


def _trie(words: list[str]) -> str:
    shared = commonprefix(words)  # noqa: RUF071 (these are not paths)
    rests = [word[len(shared) :] for word in words if word != shared]
    if not rests:
        return re.escape(shared)
    branches = "|".join(_trie(list(group)) for _, group in groupby(rests, key=lambda rest: rest[0]))
    return f"{re.escape(shared)}(?:{branches}){'?' if len(rests) < len(words) else ''}"


class Spellings:
    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = ids
        self.pattern = longest_match_pattern(ids)

    def split(self, text: str) -> list[str | int]:
        """The tokens that the text spells, and the texts between them."""
        parts = self.pattern.split(text)
        return [self.ids[part] if index % 2 else part for index, part in enumerate(parts) if part]
