"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Iterable, Sequence


class StopMatcher:
    """Holds back only what could still become a stop string. The first to be completed wins."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops = stops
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
            end, start, self.matched = min(matches)
            self._held = ""
            return text[: end if self._include else start]
        cut = _unfinished_from(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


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
