"""Builds grammars in llguidance's Lark dialect, which both engines enforce."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tokenwire_server.formats.markers import Markers
from tokenwire_server.formats.schemas import with_whole_counts
from tokenwire_server.formats.syntax import HOLES

_ANY_TEXT = "/(?s:.)*/"
# llguidance's lexer takes the longest match and never backs up, so a choice of "\n" or "\n<a"
# cannot be followed by "<b". Words and single characters never begin one another in that way.
_LEXEME = re.compile(rf"{'|'.join(HOLES)}|\w+|(?s:.)")


class Grammar:
    """Each method returns an expression, to be joined with spaces and given to `build`."""

    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + "\n"

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def token(self, token_id: int) -> str:
        return f"<[{token_id}]>"

    def pattern(self, pattern: str, holes: Mapping[str, str] | None = None) -> str:
        """A syntax's pattern, with its markers as tokens, and an expression for each hole."""
        parts = []
        for index, part in enumerate(self.markers.split(pattern)):
            if index % 2:
                parts.append(self.token(self.markers.ids[part]))
            else:
                lexemes = _LEXEME.findall(part)
                parts += [(holes or {}).get(lexeme) or self.text(lexeme) for lexeme in lexemes]
        return " ".join(parts) or '""'

    def optional_space(self, space: str) -> str:
        return " ".join(f"{self.text(character)}?" for character in space)

    def free_text(self, without: Iterable[str] = (), matching: Sequence[str] = ()) -> str:
        """Any text that has none of the patterns, and matches all the regular expressions."""
        return self._named("rule", self._free(without, matching))

    def text_through(
        self, closer: str, without: Iterable[str] = (), matching: Sequence[str] = ()
    ) -> str:
        """Such a text, and then the pattern that ends it."""
        free = self._free([closer.strip(), *without], matching)
        lead, *rest = self.markers.split(closer)
        text = self._named("TEXT", f"{free} {self.text(lead)}") if lead else free
        if rest:
            return f"{self._named('rule', text)} {self.pattern(''.join(rest))}"
        return self._named("rule", text, "[lazy]")

    def one_of(self, options: Iterable[str]) -> str:
        return self._named("rule", " | ".join(dict.fromkeys(options)))

    def json(self, schema: Mapping[str, Any], compact: bool = False) -> str:
        """With free whitespace, a model could pad its JSON until it runs out of tokens."""
        comma, colon = (",", ":") if compact else (", ", ": ")
        style = {"whitespace_flexible": False, "item_separator": comma, "key_separator": colon}
        text = json.dumps({"x-guidance": style, **with_whole_counts(schema)}, ensure_ascii=False)
        return self._named("rule", f"%json {text}")

    def regex(self, pattern: str) -> str:
        return self._named("rule", _regex(pattern))

    def lark_or_gbnf(self, grammar: str) -> str:
        """Raises whatever the GBNF converter does."""
        from llguidance.gbnf_to_lark import any_to_lark

        return self._named("rule", f"%lark {{\n{any_to_lark(grammar)}\n}}")

    def declare(self) -> str:
        """A name for a rule that may refer to itself. `define` must follow."""
        name = f"rule{len(self._names)}"
        self._names[name, ""] = name
        return name

    def define(self, name: str, options: Iterable[str]) -> None:
        self._rules.append(f"{name}: {' | '.join(options)}")

    def _free(self, without: Iterable[str], matching: Sequence[str]) -> str:
        # In JSON Schema, \d and \w match only ASCII.
        conditions = [_regex(source, ascii_classes="dw") for source in matching]
        banned = [
            f"~({_ANY_TEXT} {self.text(pattern)} {_ANY_TEXT})"
            for pattern in dict.fromkeys(without)
            if not self._has_control_token(pattern)
        ]
        return self._named("TEXT", " & ".join([_ANY_TEXT, *conditions, *banned]))

    def _has_control_token(self, pattern: str) -> bool:
        tokens = self.markers.split(pattern)[1::2]
        return not self.markers.never_text.isdisjoint(tokens)

    def _named(self, kind: str, body: str, attribute: str = "") -> str:
        key = (kind + attribute, body)
        if key not in self._names:
            self._names[key] = f"{kind}{len(self._names)}"
            self._rules.append(f"{self._names[key]}{attribute}: {body}")
        return self._names[key]


def _regex(pattern: str, ascii_classes: str = "") -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, ascii_classes)}/" if pattern else '""'
