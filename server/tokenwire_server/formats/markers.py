"""Knows which parts of a pattern are tokens, and splits patterns into their pieces of markup.

The reader sees each marker token as one lone surrogate, called its symbol. Decoded text never
holds one, so text that only spells a marker cannot pass for it.
"""

from collections.abc import Iterable

import regex

from tokenwire_server.formats.syntax import HOLES, Delimiters
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import is_never_text, reply_controls
from tokenwire_server.tokenizers.spellings import longest_match_pattern

STOP, CUT = ENDS = ("\ud800", "\ud801")
"""One of these symbols follows a reply's last token: the model stopped, or it was cut off."""
SYMBOLS = "\ud800-\udfff"
"""All symbols, as a range in a character class."""
_HOLE = "|".join(HOLES)
_INSIDE = r"[^\s‹›\p{Ps}\p{Pe}\p{Pi}\p{Pf}]{1,80}"
_TAG = "|".join(
    (
        r"<+[^<>\n‹]{1,80}>+",
        r"\[+/?[\w|:]+\]+",
        r"\][<>|\]]{1,3}\w+[<>|\[]{0,2}[<>|]\[",
        rf"(?![({{\[‹])[\p{{Ps}}\p{{Pi}}]+{_INSIDE}(?:(?![)}}\]›])[\p{{Pe}}\p{{Pf}}])+",
        *(rf"{sign}+/?\w+{sign}+" for sign in ("@", "#", "%", "§", "~", r"\$")),
    )
)
"""A word in any kind of brackets, which is one piece of markup even if it is not one token."""


class Markers:
    def __init__(self, tokenizer: Tokenizer, patterns: Iterable[str]) -> None:
        """Takes the control tokens that the patterns spell."""
        text = "\0".join(patterns)
        known = reply_controls(tokenizer)
        spelled = longest_match_pattern(spelling for spelling in known if spelling in text)
        self.ids = {spelling: known[spelling] for spelling in spelled.findall(text)}
        self.special = self.ids.keys() & tokenizer.special_tokens.keys()
        self.never_text = {spelling for spelling in self.ids if is_never_text(tokenizer, spelling)}
        self._symbols = {token: chr(ord(CUT) + 1 + n) for n, token in enumerate(self.ids)}
        self.spellings = {ord(symbol): spelling for spelling, symbol in self._symbols.items()}
        self.by_id = {self.ids[token]: (token, symbol) for token, symbol in self._symbols.items()}
        self._token = longest_match_pattern(self.ids)
        token = self._token.pattern.replace("(", "(?:", 1)
        self._atom = regex.compile(rf"{token}|{_HOLE}|{_TAG}|[^\W\d]+|\d+|(?s:.)")
        self._boundary = regex.compile(rf"({token}|{_HOLE}|{_TAG}|(?<!\S)[)}}\]]+)|\s+")

    def split(self, pattern: str) -> list[str]:
        """Texts at even positions, and the spellings of tokens at odd ones."""
        return self._token.split(pattern)

    def as_symbols(self, text: str) -> str:
        return self._token.sub(lambda found: self._symbols[found[0]], text)

    def spelled(self, symbols: str) -> str:
        return symbols if symbols.isascii() else symbols.translate(self.spellings)

    def atoms(self, pattern: str) -> list[str]:
        """Tokens, holes, tags, words and single characters, which join to the pattern."""
        return self._atom.findall(pattern)

    def units(self, pattern: str) -> list[str]:
        """Tokens, holes, tags and the stretches between them, without whitespace."""
        return list(filter(None, self._boundary.split(pattern)))

    def is_marker(self, atom: str) -> bool:
        return atom in self.ids or bool(regex.fullmatch(_TAG, atom))

    def shared_marker(self, tags: Delimiters) -> str:
        """The marker with which both tags begin, as where a family puts one before every tag."""
        opener, closer = ("".join(self.units(tag)[:1]) for tag in tags)
        return opener if opener == closer and self.is_marker(opener) else ""

    def announces(self, pattern: str) -> bool:
        """Whether the pattern begins with a token, a tag or a word, not with mere punctuation."""
        first = next(iter(self.units(pattern)), "")
        return first not in HOLES and (first in self.ids or any(map(str.isalpha, first)))
