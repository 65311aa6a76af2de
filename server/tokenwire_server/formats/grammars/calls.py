"""The grammar of a run of tool calls."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats import schemas
from tokenwire_server.formats.grammars.builder import Grammar
from tokenwire_server.formats.grammars.nested_tags import TagGrammar
from tokenwire_server.formats.grammars.values import ANY_KEY, Values
from tokenwire_server.formats.reading.patterns import Patterns, leading_space, trailing_space
from tokenwire_server.formats.schemas import InexpressibleError, Schema
from tokenwire_server.formats.syntax import (
    ARGUMENTS,
    ID,
    KEY,
    NAME,
    NUMBER,
    ArgumentList,
    Calls,
    JsonObject,
    NestedTags,
    Record,
)


class CallGrammar:
    def __init__(
        self, grammar: Grammar, calls: Calls, tools: Sequence[Function], short_ids: bool
    ) -> None:
        self._grammar = grammar
        self._calls = calls
        self._id = "[A-Za-z0-9]{9}" if short_ids else "[A-Za-z0-9_-]{1,40}"
        self._bodies = {tool.name: self._body(tool) for tool in tools}

    def run(self, several: bool, written: str = "") -> str:
        """One call, or one or more. `written` is the start of the run, which is left out."""
        grammar, calls = self._grammar, self._calls
        start = calls.opener + calls.head
        space = "" if written else leading_space(start)
        parts = [grammar.optional_space(space), self._call(start.lstrip().removeprefix(written))]
        if several and calls.separator is not None:
            parts.append(f"({self._call(calls.separator + calls.head)})*")
        parts += [
            grammar.pattern(calls.closer.rstrip()),
            grammar.optional_space(trailing_space(calls.closer)),
        ]
        return " ".join(parts)

    def _call(self, head: str) -> str:
        return self._grammar.one_of(
            f"{self._filled(head, name)} {body} {self._filled(self._calls.tail, name)}"
            for name, body in self._bodies.items()
        )

    def _filled(self, pattern: str, name: str, arguments: str = "") -> str:
        """Text that is the same for every tool gets a rule of its own, to be written only once."""
        grammar = self._grammar
        holes = {NAME: grammar.text(name), ARGUMENTS: arguments}
        for hole, source in ((ID, self._id), (NUMBER, "[0-9]{1,4}")):
            if hole in pattern:
                holes[hole] = grammar.regex(source)
        return grammar.one_of([grammar.pattern(pattern, holes)])

    def _body(self, tool: Function) -> str:
        if not Patterns(self._grammar.markers).reads(self._calls.head, NAME, tool.name):
            problem = f"the name {tool.name[:80]!r} has a character that this model's format"
            raise UnsupportedError(f"{problem} cannot write in a name", field="tools")
        body, schema = self._calls.body, schemas.arguments_schema(tool)
        values = Values(self._grammar, self._calls.notation, schema)
        if isinstance(body, Record):
            name = json.dumps(tool.name, ensure_ascii=False)[1:-1]
            return self._filled(body.pattern, name, values.json(schema))
        if isinstance(body, JsonObject):
            return values.json(schema)
        try:
            if isinstance(body, NestedTags):
                return TagGrammar(self._grammar, body, values, schema).write()
            return _ListGrammar(self._grammar, body, values, schema).write()
        except InexpressibleError as error:
            problem = f"the schema of {tool.name[:80]!r} {error}, which this model's format"
            raise UnsupportedError(f"{problem} cannot enforce", field="tools") from None


class _ListGrammar:
    def __init__(self, grammar: Grammar, body: ArgumentList, values: Values, root: Schema) -> None:
        self._grammar = grammar
        self._body = body
        self._values = values
        self._root = root

    def write(self) -> str:
        separator = self._body.separator and self._grammar.pattern(self._body.separator)
        options = [
            self._values.members(branch, self._argument, separator)
            for branch in self._values.branches(self._root)
        ]
        # Templates that put each argument on a line may write an empty line for none.
        is_on_lines = "\n" in self._body.spellings[0].after
        return self._grammar.one_of(options) + ' "\\n"?' * is_on_lines

    def _argument(self, name: str | None, schema: Any) -> str:
        markers, before = self._grammar.markers, self._body.spellings[0].before
        if name is not None and not Patterns(markers).reads(before, KEY, name):
            raise InexpressibleError(f"has the key {name[:80]!r}")
        key = self._grammar.regex(ANY_KEY) if name is None else self._grammar.text(name)
        branches = self._values.branches(schema)
        options = (rule for branch in branches for rule in self._spelled(key, branch))
        return self._grammar.one_of(options)

    def _spelled(self, key: str, branch: Schema) -> Iterator[str]:
        grammar, kind = self._grammar, branch["type"]
        if kind == "string" and self._body.escapes:
            kind = "number"  # With its quotes, such a string stands where any other value does.
        for spelling in self._body.spellings:
            before = grammar.pattern(spelling.before, {KEY: key})
            if kind == "string" and kind in spelling.types and spelling.after.strip():
                closer = spelling.after
                text, has_key, rest = closer.partition(KEY)
                after = grammar.pattern(has_key + rest, {KEY: key})
                yield f"{before} {self._values.raw_string(branch, text)} {after}"
            elif kind in spelling.types:
                after = grammar.pattern(spelling.after, {KEY: key})
                yield f"{before} {self._values.literal(branch)} {after}"
