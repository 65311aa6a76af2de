"""Builds grammars in llguidance's Lark dialect, which both engines enforce."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tokenwire_server.tokenizers.base import Tokenizer

# With free whitespace, a model can pad its JSON until it runs out of tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.)*/"


class Grammar:
    """Each method returns an expression, to be joined with spaces and given to `build`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules]) + "\n"

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else '""'

    def marker(self, spelling: str) -> str:
        token_id = self._tokenizer.token_id(spelling)
        return self.text(spelling) if token_id is None else f"<[{token_id}]>"

    def any_text(self) -> str:
        return self._rule(_ANY_TEXT)

    def text_through(self, spelling: str) -> str:
        """Any text up to and including the first such marker."""
        if self._tokenizer.token_id(spelling) is not None:
            return f"{self.any_text()} {self.marker(spelling)}"
        terminal = self._terminal(f"{_ANY_TEXT} {self.text(spelling)}")
        return self._rule(terminal, lazy=True)

    def text_without(self, spelling: str) -> str:
        if self._tokenizer.token_id(spelling) is not None:
            return self.any_text()
        having = f"{_ANY_TEXT} {self.text(spelling)} {_ANY_TEXT}"
        return self._terminal(f"{_ANY_TEXT} & ~({having})")

    def one_of(self, options: Iterable[str]) -> str:
        return self._rule(" | ".join(options))

    def json(self, schema: Mapping[str, Any] | bool) -> str:
        if not isinstance(schema, bool):
            schema = {"x-guidance": _JSON_STYLE, **schema}
        return self._rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        return self._rule(f"/{regex_to_lark(pattern)}/" if pattern else '""')

    def lark_or_gbnf(self, grammar: str) -> str:
        """Raises whatever the GBNF converter does."""
        from llguidance.gbnf_to_lark import any_to_lark

        return self._rule(f"%lark {{\n{any_to_lark(grammar)}\n}}")

    def _rule(self, body: str, lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if lazy else ''}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        name = f"TEXT{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name
