"""A position in a text that is still arriving.

Readers are generators that read as if the whole reply were there. They yield when they need more,
and run on after the next token. Every rule matches a bounded length, so the cursor holds back a
bounded text, and reading stays linear.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import regex

from tokenwire_server.formats.markers import CUT, ENDS, STOP

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]


class Rule:
    def __init__(self, source: str, meaning: Any = None, firsts: str = "") -> None:
        """`source` is a regular expression. Its group `rest` must follow, but is not taken.

        A search for the rule tries it at the characters in `firsts`.
        """
        self.match = regex.compile(source).match
        self.meaning = meaning
        self.firsts = firsts


class Found(NamedTuple):
    meaning: Any
    match: "regex.Match[str]"

    def hole(self, name: str) -> str:
        return (self.match.groupdict().get(name) or "").strip()


Accept = Callable[[Found], bool]


class Exits:
    """Rules that end a stretch of text. Where several match, the first wins."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self.by_first: defaultdict[str, list[Rule]] = defaultdict(list)
        for rule in rules:
            for first in set(rule.firsts):
                self.by_first[first].append(rule)
        self.search = re.compile(f"[{re.escape(''.join(self.by_first))}{STOP}{CUT}]").search


def in_pieces(text: str) -> Iterator[str]:
    """Reading is linear only if the text comes in pieces of bounded size."""
    return (text[start : start + 1024] for start in range(0, len(text), 1024))


class Cursor:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._dropped = 0
        self.ended = False
        self.ended_in_a_rule = False
        """The reply ended in the middle of something that could have matched."""
        self.tapes: list[list[str]] = []
        """Lists that get a copy of all that is taken."""
        self._waiting: tuple[Exits, Emit] | None = None

    def pass_on(self, text: str) -> bool:
        """Emits a text at once if all that the reading would do is emit it, as with most tokens."""
        if not (waiting := self._waiting) or self.tapes or waiting[0].search(text):
            return False
        self._dropped += len(text)
        waiting[1](text)
        return True

    def push(self, text: str) -> None:
        """Takes a token's text, or a piece of `in_pieces`."""
        self._dropped += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    def end(self, stopped: bool) -> None:
        self.push(STOP if stopped else CUT)
        self.ended = True

    @property
    def offset(self) -> int:
        """How many characters have been taken."""
        return self._dropped + self._at

    @property
    def exhausted(self) -> bool:
        return self._text.startswith(ENDS, self._at)

    def take(self, found: Found) -> str:
        match = found.match
        return self._take_to(match.start("rest") if "rest" in match.re.groupindex else match.end())

    def take_all(self) -> str:
        return self._take_to(len(self._text) - self.ended)

    def choose(self, rules: Sequence[Rule], accept: Accept | None = None) -> Reading[Found | None]:
        """The first rule that matches here. Nothing is taken."""
        for rule in rules:
            while (match := rule.match(self._text, self._at, partial=True)) and match.partial:
                if self.ended:
                    break
                yield
                self.ended_in_a_rule = self.ended
            if match and not match.partial:
                found = Found(rule.meaning, match)
                if not accept or accept(found):
                    return found
        return None

    def skip(self, rules: Sequence[Rule]) -> Reading[None]:
        """Takes each of the rules in turn, if it matches."""
        for rule in rules:
            if found := (yield from self.choose((rule,))):
                self.take(found)

    def skip_all(self, characters: str) -> Reading[None]:
        while True:
            self._take_to(len(self._text) - len(self._text[self._at :].lstrip(characters)))
            if self._at < len(self._text):
                return
            yield

    def until(
        self, exits: Exits, emit: Emit, accept: Accept | None = None
    ) -> Reading[Found | None]:
        """Takes and emits all that comes before an exit. None if the reply ends first."""
        tried = 0
        while True:
            candidate = exits.search(self._text, self._at + tried)
            end = candidate.start() if candidate else len(self._text)
            if end > self._at:
                emit(self._take_to(end))
            if not candidate:
                tried, self._waiting = 0, (exits, emit)
                yield
                self._waiting = None
            elif candidate[0] in ENDS:
                return None
            elif found := (yield from self.choose(exits.by_first[candidate[0]], accept)):
                return found
            else:
                tried = 1

    def _take_to(self, end: int) -> str:
        taken, self._at = self._text[self._at : end], end
        for tape in self.tapes:
            tape.append(taken)
        return taken
