"""Reads a run of tool calls. JSON arguments are passed on unchanged, as they arrive."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from tokenwire_server.formats.markers import SYMBOLS
from tokenwire_server.formats.reading.argument_list import ListReader, ListRules
from tokenwire_server.formats.reading.cursor import Cursor, Emit, Found, Reading, Rule
from tokenwire_server.formats.reading.literals import Literals
from tokenwire_server.formats.reading.nested_tags import TagReader, TagRules
from tokenwire_server.formats.reading.patterns import GAP, Patterns, ahead
from tokenwire_server.formats.schemas import Schema
from tokenwire_server.formats.stages import Sink
from tokenwire_server.formats.syntax import HOLES, ArgumentList, Calls, NestedTags, Record

_KEY = rf"""(?:"(?P<key>[^"{SYMBOLS}]{{0,200}}+)"|'(?P<key>[^'{SYMBOLS}]{{0,200}}+)')"""
_MEMBER = Rule(rf"{GAP},?{GAP}{_KEY}{GAP}:", "member")
_END_OF_RECORD = Rule(rf"{GAP},?{GAP}\}}")
_NEXT_RECORD = Rule(rf"{GAP}[,;]?{GAP}\{{")
_END_OF_ARRAY = Rule(rf"{GAP}\]")
_PYTHON_DICT = Rule(rf"\{{{GAP}'")
_OBJECT = Rule(r"\{")
_SPACE = " \t\r\n"


class CallOpening(NamedTuple):
    """The meaning of a rule that starts a call."""

    rules: "CallRules"
    must_be_offered: bool
    """Its markup could be prose, so it is a call only if it names one of the request's tools."""
    is_unwrapped: bool = False


class CallRules:
    def __init__(self, patterns: Patterns, calls: Calls) -> None:
        self._patterns = patterns
        self.calls = calls
        markers, start = patterns.markers, calls.opener + calls.head
        stops = [
            patterns.rule(unit)
            for unit in (*markers.units(start)[:1], *markers.units(calls.tail + calls.closer))
            if markers.announces(unit) and not unit[0].isalpha()
        ]
        self.json = Literals(stops=stops, loose=False)
        self.python = Literals(stops=stops)
        self.listed: ListRules | TagRules | None = None
        if isinstance(calls.body, ArgumentList):
            self.listed = ListRules(patterns, calls, calls.body, stops)
        elif isinstance(calls.body, NestedTags):
            self.listed = TagRules(patterns, calls, calls.body)
        must_be_offered = calls.must_be_offered or not markers.announces(start)
        heads = (calls.head, *calls.other_heads)
        self.starts = [self._start(calls.opener + head, must_be_offered) for head in heads]
        self.next = []
        if calls.separator is not None and calls.head.strip():
            self.next = [self._start(calls.separator + head, must_be_offered) for head in heads]
        if unwrapped := calls.unwrapped_head:
            self.starts.append(self._start(unwrapped, must_be_offered=True, is_unwrapped=True))
            self.next.append(self.starts[-1])
        self.tail = patterns.each_unit(calls.tail)
        if not self.listed and markers.announces(calls.tail):  # Models miscount their braces.
            self.tail.insert(0, Rule(rf"{GAP}\}}{ahead(patterns.source(calls.tail))}"))
        self.closer = patterns.each_unit(calls.closer)

    def _start(self, pattern: str, must_be_offered: bool, is_unwrapped: bool = False) -> Rule:
        patterns = self._patterns
        if is_record := isinstance(self.calls.body, Record):
            pattern = pattern.rstrip().removesuffix("[")
        is_bare = not patterns.markers.announces(pattern)
        source, first = patterns.source(pattern, True, is_bare), patterns.first(pattern)
        if is_record:  # Models put several records in an array, whatever their template does.
            source, first = rf"{source}{GAP}\[?{GAP}\{{", first or "[{"
        elif is_unwrapped or pattern.rstrip().endswith(HOLES):
            source += ahead(self.listed.start if self.listed else rf"{GAP}\{{")
        return Rule(source, CallOpening(self, must_be_offered, is_unwrapped), first)


class CallReader:
    def __init__(
        self,
        cursor: Cursor,
        tools: Mapping[str, Schema],
        sink: Sink,
        arguments: Emit,
        stray: Emit,
        is_enforced: bool,
    ) -> None:
        """`arguments` and `stray` take symbols. `stray` gets what proves to be no call.

        `is_enforced`: a grammar holds the model, so what it let pass as text is never a call.
        """
        self._is_enforced = is_enforced
        self._cursor = cursor
        self._tools = tools
        self._sink = sink
        self._arguments = arguments
        self._stray = stray
        self.count = 0
        """How many calls have begun."""
        self.may_be_over = False
        """All that was begun has been closed."""

    def accepts(self, found: Found) -> bool:
        start = found.meaning
        if not isinstance(start, CallOpening) or not start.must_be_offered:
            return True
        if start.is_unwrapped and self._is_enforced:
            return False
        return not (name := found.hole("name")) or name in self._tools

    def read(self, first: Found) -> Reading[None]:
        cursor, count = self._cursor, self.count
        rules: CallRules = first.meaning.rules
        found: Found | None = first
        while found:
            lead, before, self.may_be_over = cursor.take(found), self.count, False
            if name := found.hole("name"):
                self._begin(name, found.hole("id"))
            if isinstance(rules.calls.body, Record):
                yield from self._records(found.meaning, rules.calls.body, lead, bool(name))
            elif (yield from self._body(rules, name)):
                self._sink.end_call()
            if self.count == before:
                break
            yield from cursor.skip(rules.tail)
            self.may_be_over = not rules.closer
            found = yield from cursor.choose(rules.next, self.accepts)
        if self.count > count:
            yield from cursor.skip(rules.closer)

    def _begin(self, name: str, call_id: str = "") -> None:
        self.count += 1
        self._sink.begin_call(name, call_id or None)

    def _body(self, rules: CallRules, name: str) -> Reading[bool]:
        if not rules.listed:
            return self._json(rules, self._arguments)
        schema = self._tools.get(name, {})
        shared = (self._cursor, schema, self._arguments, self._stray, self._is_enforced)
        if isinstance(rules.listed, TagRules):
            return TagReader(rules.listed, *shared).read()
        return ListReader(rules.listed, *shared).read()

    def _json(self, rules: CallRules, emit: Emit) -> Reading[bool]:
        """Models also quote the whole object, or write "" or null where there is none."""
        cursor = self._cursor
        yield from cursor.skip_all(_SPACE)
        found = yield from cursor.choose((_PYTHON_DICT, _OBJECT))
        if found and found.match[0] == "{":
            return (yield from rules.json.scan(cursor, emit))
        parts: list[str] = []
        is_whole = yield from rules.python.scan(cursor, parts.append)
        text = "".join(parts)
        if is_whole:
            text = rules.python.as_json(text) or text
            text = text if (quoted := _string(text)) is None else quoted
        emit("{}" if is_whole and text.strip() in ("", "null") else text)
        return is_whole

    def _records(self, start: CallOpening, record: Record, lead: str, named: bool) -> Reading[None]:
        cursor = self._cursor
        while (yield from self._record(start, record, lead, named)):
            if not (found := (yield from cursor.choose((_NEXT_RECORD,)))):
                yield from cursor.skip((_END_OF_ARRAY,))
                return
            lead, named = cursor.take(found), False

    def _record(self, start: CallOpening, record: Record, lead: str, named: bool) -> Reading[bool]:
        """Reads on from the opening brace, and says whether the record was a call."""
        cursor, rules = self._cursor, start.rules
        unclaimed = [lead]  # It goes back to the answer if no name comes.
        if not named:
            cursor.tapes.append(unclaimed)
        early: list[str] = []
        is_whole: bool | None = None  # None until the arguments come.
        while found := (yield from cursor.choose((_MEMBER, _END_OF_RECORD))):
            cursor.take(found)
            key = found.hole("key")
            if not found.meaning:
                if named and is_whole is None:
                    self._arguments("{}")
                    self._sink.end_call()
                break
            if is_whole is None and key in (record.arguments_key, "arguments", "parameters"):
                is_whole = yield from self._json(rules, self._arguments if named else early.append)
                if named and is_whole:
                    self._sink.end_call()
                continue
            parts: list[str] = []
            yield from cursor.skip_all(_SPACE)
            yield from rules.python.scan(cursor, parts.append)
            if not named and key in (record.name_key, "name"):
                name = _string(rules.python.as_json("".join(parts)) or "")
                if not name or (start.must_be_offered and name not in self._tools):
                    break
                named = True
                cursor.tapes.pop()
                self._begin(name)
                self._arguments("".join(early))
                if is_whole:
                    self._sink.end_call()
        if not named:
            self._stray("".join(cursor.tapes.pop()))
        return named


def _string(text: str) -> str | None:
    with suppress(ValueError):  # Also for half of a surrogate pair, which no reply can carry.
        if text.startswith('"'):
            return str(json.loads(text, strict=False)).encode().decode()
    return None


def text_exits(rules: Sequence[CallRules]) -> list[Rule]:
    """The rules that start a call in the middle of a text."""
    return [rule for variant in rules if variant.calls.inside_text for rule in variant.starts]
