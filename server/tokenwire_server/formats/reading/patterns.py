"""Turns a syntax's patterns into rules. Models stray in their whitespace, so rules allow any."""

import re
from typing import Any

from tokenwire_server.formats.markers import SYMBOLS, Markers
from tokenwire_server.formats.reading.cursor import Rule
from tokenwire_server.formats.syntax import HOLES, ID, KEY, NAME, NUMBER

GAP = r"\s{0,40}+"
_LONGEST_NAME = 256


def either(*sources: str) -> str:
    return f"(?:{'|'.join(sources)})"


def ahead(source: str) -> str:
    return f"(?P<rest>{source})"


def leading_space(pattern: str) -> str:
    return pattern[: len(pattern) - len(pattern.lstrip())]


def trailing_space(pattern: str) -> str:
    return pattern[len(pattern.rstrip()) :]


class Patterns:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers

    def source(self, pattern: str, capture: bool = False, is_bare: bool = False) -> str:
        """A regular expression for the pattern, with any whitespace before it and none after.

        `is_bare`: no marker announces it. Then a name has no spaces, and a key no quotes, so that
        other text is soon seen to be neither.
        """
        units = self.markers.units(pattern)
        sources = []
        for unit, following in zip(units, [*units[1:], ""], strict=False):
            if unit not in HOLES:
                sources.append(GAP.join(map(self._escaped, self.markers.atoms(unit))))
                continue
            barred = SYMBOLS + re.escape(f"\n{self.markers.as_symbols(following)[:1]}")
            barred += {NAME: '"{', KEY: ""}.get(unit, r"\s")
            barred += (r"'\"" if unit == KEY else r"\s'") if is_bare else ""
            text = rf"[^\s<{barred}][^{barred}]{{0,{_LONGEST_NAME}}}?"
            group = {NAME: "?P<name>", KEY: "?P<key>", ID: "?P<id>"}.get(unit) if capture else None
            sources.append(r"\d{1,9}" if unit == NUMBER else f"({group or '?:'}{text})")
        return "".join(GAP + source for source in sources)

    def reads(self, pattern: str, hole: str, text: str) -> bool:
        """Whether a name or a key would be read back from this hole."""
        if hole not in pattern or re.fullmatch(r"[\w.-]{1,200}", text):
            return True
        rule = Rule(self.source(pattern, True, not self.markers.announces(pattern)) + r"\s*\Z")
        filled = pattern.replace(ID, "0").replace(NUMBER, "0").replace(hole, text)
        found = rule.match(self.markers.as_symbols(filled))
        return bool(found and text in found.groups())

    def first(self, pattern: str) -> str:
        """The pattern's first character that is not whitespace, unless a hole comes first."""
        pattern = pattern.lstrip()
        return "" if pattern.startswith(HOLES) else self.markers.as_symbols(pattern)[:1]

    def rule(self, pattern: str, meaning: Any = None) -> Rule:
        return Rule(self.source(pattern), meaning, self.first(pattern))

    def closer(
        self, pattern: str, meaning: Any = None, then: str = "", capture: bool = False
    ) -> Rule:
        """Ends a text. Only the pattern's own leading whitespace is kept out of that text."""
        space = leading_space(pattern)
        source = f"(?:{re.escape(space)})?{self.source(pattern, capture).removeprefix(GAP)}"
        return Rule(source + then, meaning, space[:1] + self.first(pattern))

    def space_after(self, pattern: str) -> list[Rule]:
        """For the whitespace between a pattern and the text that it opens."""
        space = trailing_space(pattern)
        return [Rule(re.escape(space))] if space else []

    def each_unit(self, pattern: str) -> list[Rule]:
        """For markup that ends something, any part of which a model may leave out."""
        units = self.markers.units(pattern)
        if any(unit in HOLES for unit in units):
            return [self.rule(pattern)]
        return list(map(self.rule, units))

    def _escaped(self, text: str) -> str:
        return re.escape(self.markers.as_symbols(text))
