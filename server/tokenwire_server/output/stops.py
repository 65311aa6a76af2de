"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenwire_server.tokenizers.base import Tokenizer

_SURROGATES = range(0xD800, 0xE000)  # No decoded text has one, so each can stand for a token.


@dataclass(slots=True)
class SpecialStops:
    """The stop strings that spell special tokens, which a reply's text does not always show."""

    whole: dict[int, str] = field(default_factory=dict)
    """The stops that are one token, by its id."""
    stand_ins: dict[int, str] = field(default_factory=dict)
    """A character for each hidden token that is part of a longer stop."""
    longer: dict[str, str] = field(default_factory=dict)
    """Those stops, by how they are written with the stand-ins."""

    @classmethod
    def of(cls, stops: Iterable[str], tokenizer: Tokenizer, are_hidden: bool) -> "SpecialStops":
        found = cls()
        for stop in stops:
            parts = tokenizer.split_special(stop)
            if len(parts) == 1 and isinstance(parts[0], int):
                found.whole[parts[0]] = stop
            elif len(parts) > 1 and are_hidden:
                written = (p if isinstance(p, str) else found._stand_in(p) for p in parts)
                found.longer["".join(written)] = stop
        return found

    def _stand_in(self, token_id: int) -> str:
        code = _SURROGATES[len(self.stand_ins) % len(_SURROGATES)]
        return self.stand_ins.setdefault(token_id, chr(code))


class StopMatcher:
    """Holds back only what could still become a stop string. The first to be completed wins."""

    def __init__(
        self, stops: Sequence[str], include: bool, with_stand_ins: Mapping[str, str] | None = None
    ) -> None:
        """`with_stand_ins` is `SpecialStops.longer`. A stand-in that is fed never comes out."""
        self._with_stand_ins = with_stand_ins or {}
        self._stops = [*stops, *self._with_stand_ins]
        self._include = include
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, may_stop: bool = True) -> str:
        """Returns the text that is safe to show."""
        if self.matched is not None:
            return ""
        known, text = len(self._held), self._held + text
        matches = [
            (start + len(stop), start, stop)
            for stop in (self._stops if may_stop else ())
            if (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if matches:
            _, start, stop = min(matches)
            self._held, self.matched = "", self._with_stand_ins.get(stop, stop)
            return self._shown(text[:start]) + self.matched * self._include
        cut = _unfinished_from(text, self._stops)
        self._held = text[cut:]
        return self._shown(text[:cut])

    def flush(self) -> str:
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        return text.encode(errors="ignore").decode() if self._with_stand_ins else text


def _unfinished_from(text: str, words: Iterable[str]) -> int:
    """The start of the longest suffix of `text` that is a prefix of one of the words."""
    cut = len(text)
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word) + 1))
        while 0 <= start < cut and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        if 0 <= start < cut:
            cut = start
    return cut
