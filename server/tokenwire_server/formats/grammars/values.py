"""Grammars for values that follow a schema, in JSON or in a family's own notation."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tokenwire_server.formats import schemas
from tokenwire_server.formats.grammars.builder import Grammar
from tokenwire_server.formats.grammars.strings import string_conditions
from tokenwire_server.formats.schemas import InexpressibleError, Schema
from tokenwire_server.formats.syntax import KeyOrder, Notation

Member = Callable[[str | None, Any], str]
"""Takes a key, or None for any, and the schema of its value, and gives a grammar for the two."""
_PYTHON_WORDS = {True: "True", False: "False", None: "None"}
ANY_KEY = r"[\w$@-][\w.$@ \[\]-]{0,63}"
_ANY_NESTED_KEY = r"[\w.$@-]{1,64}"
_BARE_KEY = re.compile(r'[^\s,:"\[\]{}][^\n,:"\[\]{}]*')
_MAX_ITEMS = 1000
_LOGIC = ("allOf", "not", "if")
_BEYOND_US = {
    "array": (*_LOGIC, "prefixItems", "contains", "uniqueItems"),
    "object": (
        *_LOGIC,
        *("minProperties", "maxProperties", "patternProperties", "propertyNames"),
        *("dependentRequired", "dependentSchemas", "dependencies"),
    ),
}


def check_expressible(branch: Schema) -> None:
    for keyword in _BEYOND_US.get(branch["type"], _LOGIC):
        is_implied = keyword == "minProperties" and branch.get(keyword) in range(
            len(schemas.required(branch)) + 1
        )
        if branch.get(keyword) and not is_implied:
            raise InexpressibleError(f"uses {keyword}")


class Values:
    def __init__(self, grammar: Grammar, notation: Notation, root: Schema) -> None:
        """`root` is the schema that references lead into."""
        self._grammar = grammar
        self._notation = notation
        self._root = root
        self._rules: dict[str, str] = {}
        self._undefined: list[tuple[str, Any]] = []

    def branches(self, schema: Any) -> list[Schema]:
        if not (branches := schemas.branches(schema, self._root)):
            raise InexpressibleError("allows no value for one of its parts")
        return branches

    def json(self, schema: Schema) -> str:
        if schema is not self._root and '"$ref"' in json.dumps(schema):
            schema = {**_rerooted(schema), "$defs": {"root": _rerooted(self._root)}}
        if self._notation.key_order is not KeyOrder.GIVEN:
            schema = self._with_sorted_properties(schema)
        return self._grammar.json(schema, self._notation.compact)

    def literal(self, branch: Schema) -> str:
        """A value of one type. Its nested values are defined in a loop, as they may be deep."""
        expression = self._literal(branch)
        while self._undefined:
            name, schema = self._undefined.pop()
            self._grammar.define(name, list(map(self._literal, self.branches(schema))))
        return expression

    def raw_string(self, branch: Schema, closer: str) -> str:
        """A string in which nothing is escaped, and the pattern that ends it."""
        grammar = self._grammar
        check_expressible(branch)
        if (listed := schemas.listed_values(branch)) is not None:
            return f"{grammar.one_of(map(grammar.text, listed))} {grammar.pattern(closer)}"
        return grammar.text_through(closer, matching=string_conditions(branch))

    def members(self, branch: Schema, member: Member, separator: str) -> str:
        """An object's members, in order, with the separator between those that are there."""
        grammar = self._grammar
        check_expressible(branch)
        needed = set(schemas.required(branch))
        others = branch.get("additionalProperties", True)
        listed = {**schemas.properties(branch)}
        listed |= {key: others for key in schemas.required(branch) if key not in listed}
        if not listed and others is not False:
            one = member(None, others)
            return f"({one} ({separator} {one})*)?"
        keys = [
            key
            for key in self._ordered(listed)
            if key in needed or schemas.branches(listed[key], self._root)
        ]
        if not separator:  # This form lets llguidance follow more optional members.
            return (
                " ".join(f"({member(key, listed[key])}){'?' * (key not in needed)}" for key in keys)
                or '""'
            )
        first = rest = '""'  # What is left to write, before and after some member has been.
        for key in reversed(keys):
            one = member(key, listed[key])
            with_it = f"{one} {rest}"
            first = grammar.one_of([with_it] if key in needed else [with_it, first])
            rest = grammar.one_of([f"({separator} {one}){'' if key in needed else '?'} {rest}"])
        return first

    def items(self, branch: Schema, item: Callable[[Any], str], separator: str) -> str:
        """An array's items, with the separator between them. `item` takes their schema."""
        check_expressible(branch)
        least, most = schemas.count(branch, "minItems") or 0, schemas.count(branch, "maxItems")
        if max(least, most or 0) > _MAX_ITEMS:
            raise InexpressibleError(f"has a number of items that is not from 0 to {_MAX_ITEMS}")
        if most is not None and least > most:
            raise InexpressibleError("has a minItems above its maxItems")
        if most == 0:
            return '""'
        one = item(branch.get("items", True))
        counts = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        items = one if most == 1 else f"{one} ({separator} {one}){counts}"
        return f"({items}){'' if least else '?'}"

    def _literal(self, branch: Schema) -> str:
        grammar, kind = self._grammar, branch["type"]
        listed = schemas.listed_values(branch)
        if kind in ("boolean", "null"):
            check_expressible(branch)
            words = listed or ([True, False] if kind == "boolean" else [None])
            spelled = [text for word in words for text in (json.dumps(word), _PYTHON_WORDS[word])]
            return grammar.one_of(map(grammar.text, spelled))
        if self._notation.quote == '"' or kind in ("integer", "number"):
            return self.json(branch)
        try:
            if kind == "string":
                return self._string(branch)
            if listed is not None:
                raise InexpressibleError(f"lists whole {kind}s as its values")
            return self._array(branch) if kind == "array" else self._object(branch)
        except InexpressibleError:
            if self._notation.quote != "'":
                raise
            return self.json(branch)  # Python reads that too.

    def _string(self, branch: Schema) -> str:
        grammar, quote = self._grammar, self._notation.quote
        if quote != "'":
            return f"{grammar.pattern(quote)} {self.raw_string(branch, quote)}"
        check_expressible(branch)
        if (listed := schemas.listed_values(branch)) is not None:
            python = [grammar.text(repr(value)) for value in listed if repr(value)[0] == quote]
        elif conditions := string_conditions(branch):
            inside = grammar.free_text(matching=[r"[^'\\\n]*", *conditions])
            python = [f"{grammar.text(quote)} {inside} {grammar.text(quote)}"]
        else:
            python = [grammar.regex(r"""'([^'\\\n]|\\[\\'"nrt])*'""")]
        return grammar.one_of([*python, self.json(branch)])

    def _array(self, branch: Schema) -> str:
        return f'"[" {self.items(branch, self._nested, self._spaced(","))} "]"'

    def _object(self, branch: Schema) -> str:
        marks = (
            (self._notation.quote, '"') if self._notation.quote == "'" else (self._notation.quote,)
        )
        quotes = ['""'] if self._notation.bare_keys else list(map(self._grammar.pattern, marks))

        def member(name: str | None, schema: Any) -> str:
            if name is not None and self._notation.bare_keys and not _BARE_KEY.fullmatch(name):
                raise InexpressibleError(f"has the key {name[:80]!r}")
            key = self._grammar.regex(_ANY_NESTED_KEY) if name is None else self._grammar.text(name)
            quoted = self._grammar.one_of(f"{quote} {key} {quote}" for quote in quotes)
            return f"{quoted} {self._spaced(':')} {self._nested(schema)}"

        return f'"{{" {self.members(branch, member, self._spaced(","))} "}}"'

    def _nested(self, schema: Any) -> str:
        if (key := json.dumps(schema)) not in self._rules:
            self._rules[key] = self._grammar.declare()
            self._undefined.append((self._rules[key], schema))
        return self._rules[key]

    def _spaced(self, mark: str) -> str:
        return self._grammar.pattern(mark if self._notation.compact else f"{mark} ")

    def _ordered(self, keys: Iterable[str]) -> list[str]:
        order = self._notation.key_order
        if order is KeyOrder.GIVEN:
            return list(keys)
        return sorted(keys, key=str.lower if order is KeyOrder.CASELESS else None)

    def _with_sorted_properties(self, schema: Any) -> Any:
        """llguidance takes an object's members in the order of its properties."""
        if isinstance(schema, list):
            return list(map(self._with_sorted_properties, schema))
        if not isinstance(schema, Mapping):
            return schema
        copy = {key: self._with_sorted_properties(value) for key, value in schema.items()}
        if listed := schemas.properties(copy):
            copy["properties"] = {key: listed[key] for key in self._ordered(listed)}
        return copy


def _rerooted(schema: Any) -> Any:
    """The schema for use inside another, which has the old root as its definition `root`."""
    if isinstance(schema, list):
        return list(map(_rerooted, schema))
    if not isinstance(schema, dict):
        return schema
    copy = {key: _rerooted(value) for key, value in schema.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.startswith("#"):
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
