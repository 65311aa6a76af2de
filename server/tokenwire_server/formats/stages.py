"""The pieces that parsers are made of.

A reply flows through stages, one token at a time: reasoning, then tool calls, then the answer.
Since engine steps are always split into tokens first, their size cannot affect the result.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.spellings import longest_match_pattern


class Stage(Protocol):
    def feed(self, text: str, token_id: int | None = None) -> None:
        """Takes a token with its text, which is empty if it is hidden, or else loose text."""

    def finish(self) -> None:
        """Gives up whatever is held back. Nothing is added on the model's behalf."""


class Sink(Stage, Protocol):
    """The last stage. What is fed to it is the answer."""

    def reasoning(self, text: str) -> None: ...

    def begin_call(self, name: str, call_id: str | None = None) -> None: ...

    def arguments(self, text: str) -> None: ...


class Piece(NamedTuple):
    text: str
    token_id: int | None = None
    marker: str = ""
    """The marker's spelling, if this piece is one."""


class Markers:
    """A marker is known by its id if it has one, so that a quoted one is just text."""

    def __init__(self, tokenizer: Tokenizer, spellings: Iterable[str]) -> None:
        ids = {spelling: tokenizer.token_id(spelling) for spelling in spellings}
        self.by_id = {token_id: text for text, token_id in ids.items() if token_id is not None}
        self.textual = [text for text, token_id in ids.items() if token_id is None]
        self.pattern = longest_match_pattern(self.textual)


def unfinished_from(text: str, words: Iterable[str]) -> int:
    """Where the longest end of `text` starts that could still become one of the words."""
    cut = len(text)
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word) + 1))
        while 0 <= start < cut and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        if 0 <= start < cut:
            cut = start
    return cut


class Scanner:
    """Cuts a reply into markers and texts, holding back what could still become a marker."""

    def __init__(self, markers: Markers) -> None:
        self._markers = markers
        self._held = ""

    def scan(self, text: str, token_id: int | None) -> Iterator[Piece]:
        markers = self._markers
        if token_id in markers.by_id:
            yield from self.flush()
            yield Piece(text, token_id, markers.by_id[token_id])
            return
        *parts, rest = markers.pattern.split(self._held + text)
        cut = unfinished_from(rest, markers.textual)
        if not parts and not self._held and cut == len(rest):
            yield Piece(text, token_id)
            return
        self._held = rest[cut:]
        for index, part in enumerate([*parts, rest[:cut]]):
            if part:
                yield Piece(part, None, part if index % 2 else "")
        if not text:
            yield Piece("", token_id)

    def flush(self) -> Iterator[Piece]:
        held, self._held = self._held, ""
        if held:
            yield Piece(held)


class Trimmer:
    """Drops some characters from the end of a text that arrives in pieces, and from its start."""

    def __init__(self, characters: str, start: bool = True) -> None:
        self._characters = characters
        self._at_start = start
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip(self._characters)
            self._at_start = not text
        kept = text.rstrip(self._characters)
        before = self.take_end() if kept else ""
        if len(kept) < len(text):
            self._held.append(text[len(kept) :])
        return before + kept

    def take_end(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
