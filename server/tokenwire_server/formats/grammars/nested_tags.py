"""The grammar of arguments in which arrays and objects are tags too."""

import json
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from tokenwire_server.formats import schemas
from tokenwire_server.formats.grammars.builder import Grammar
from tokenwire_server.formats.grammars.strings import string_conditions
from tokenwire_server.formats.grammars.values import ANY_KEY, Values, check_expressible
from tokenwire_server.formats.reading.patterns import Patterns
from tokenwire_server.formats.schemas import InexpressibleError, Schema
from tokenwire_server.formats.syntax import KEY, NUMBER, Delimiters, NestedTags


class TagGrammar:
    def __init__(self, grammar: Grammar, body: NestedTags, values: Values, root: Schema) -> None:
        self._grammar = grammar
        self._body = body
        self._values = values
        self._root = root
        self._marker = grammar.markers.shared_marker(body.member)
        self._rules: dict[tuple[str, str], str] = {}
        self._undefined: list[tuple[str, str, Any]] = []

    def write(self) -> str:
        """Nested values are defined in a loop, as they may be deep or refer to themselves."""
        roots = self._values.branches(self._root)
        options = [self._members(branch, is_nested=False) for branch in roots]
        while self._undefined:
            name, closer, schema = self._undefined.pop()
            self._grammar.define(name, list(self._contents(schema, closer)))
        return self._grammar.one_of(options)

    def _members(self, branch: Schema, is_nested: bool) -> str:
        tags = self._body.member if is_nested else self._body.argument
        if self._body.omits_null:  # The reader puts these back.
            nullable = schemas.required_nullables(branch, self._root)
            branch = {
                **branch,
                "required": [k for k in schemas.required(branch) if k not in nullable],
            }
        return self._values.members(branch, partial(self._member, tags, is_nested), "")

    def _member(self, tags: Delimiters, is_nested: bool, key: str | None, schema: Any) -> str:
        if key is not None and not self._can_write(tags, key):
            raise InexpressibleError(f"has the key {key[:80]!r}")
        return self._element(tags, is_nested, key, schema)

    def _can_write(self, tags: Delimiters, key: str) -> bool:
        patterns = Patterns(self._grammar.markers)
        looks_like_closer = tags.opener.replace(KEY, key).startswith(tags.closer.partition(KEY)[0])
        return not looks_like_closer and patterns.reads(tags.opener, KEY, key)

    def _element(self, tags: Delimiters, is_nested: bool, key: str | None, schema: Any) -> str:
        """A key of None is any. The value's rule takes as much of the closer as ends a string."""
        grammar = self._grammar
        if self._marker and self._marker in tags.closer:
            closer = "".join(tags.closer.partition(self._marker)[:2])
            rest = tags.closer.removeprefix(closer)
        elif key is None:
            closer = tags.closer.partition(KEY)[0]
            rest = tags.closer.removeprefix(closer)
        else:
            closer, rest = tags.closer.replace(KEY, key), ""
        if (known := (closer, json.dumps(schema))) not in self._rules:
            self._rules[known] = grammar.declare()
            self._undefined.append((self._rules[known], closer, schema))
        holes = {KEY: grammar.regex(ANY_KEY) if key is None else grammar.text(key)}
        if NUMBER in tags.opener:
            holes[NUMBER] = grammar.regex("[0-9]{1,4}")
        opener = (self._nested_markup if is_nested else grammar.pattern)(tags.opener, holes)
        return f"{opener} {self._rules[known]} {grammar.pattern(rest, holes)}"

    def _nested_markup(self, pattern: str, holes: Mapping[str, str] | None = None) -> str:
        """The marker is one lexeme: it may also end a string, and the lexer never backs up."""
        grammar, marker = self._grammar, self._marker
        if not marker or marker in grammar.markers.ids:
            return grammar.pattern(pattern, holes)
        parts = (grammar.pattern(part, holes) for part in pattern.split(marker))
        return f" {grammar.text(marker)} ".join(parts)

    def _contents(self, schema: Any, closer: str) -> Iterator[str]:
        values = self._values
        branches = values.branches(schema)
        may_nest = any(branch["type"] in ("array", "object") for branch in branches)
        for branch in branches:
            kind = branch["type"]
            if kind == "string":
                yield self._string(branch, closer, may_nest)
                continue
            if kind not in ("array", "object"):
                value = values.literal(branch)
            elif schemas.listed_values(branch) is not None:
                raise InexpressibleError(f"lists whole {kind}s as its values")
            elif kind == "array":
                value = values.items(branch, partial(self._element, self._body.item, True, ""), "")
            else:
                value = self._members(branch, is_nested=True)
            yield f"{value} {self._nested_markup(closer)}"

    def _string(self, branch: Schema, closer: str, may_nest: bool) -> str:
        """Where tags are plain text, a string may not begin as the value of another type does."""
        if self._marker or not may_nest or schemas.listed_values(branch) is not None:
            return self._values.raw_string(branch, closer)
        check_expressible(branch)
        firsts = {tags.opener.lstrip()[0] for tags in (self._body.member, self._body.item)}
        barred = "".join(f"\\x{{{ord(character):x}}}" for character in sorted(firsts))
        conditions = [*string_conditions(branch), rf"\s*([^\s{barred}](?s:.)*)?"]
        return self._grammar.text_through(closer, matching=conditions)
