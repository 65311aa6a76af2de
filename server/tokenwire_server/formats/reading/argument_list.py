"""Reads arguments that are listed one by one, and passes them on as a JSON object."""

from collections.abc import Sequence
from enum import Enum, auto
from functools import cached_property, partial

from tokenwire_server.formats import schemas
from tokenwire_server.formats.markers import STOP
from tokenwire_server.formats.reading.cursor import Cursor, Emit, Exits, Found, Reading, Rule
from tokenwire_server.formats.reading.literals import (
    ESCAPE,
    Literals,
    from_escaped,
    in_json_string,
)
from tokenwire_server.formats.reading.patterns import GAP, Patterns, ahead, either, trailing_space
from tokenwire_server.formats.syntax import KEY, Argument, ArgumentList, Calls

_NULL = "(?:null|None)"
_LITERAL = [Rule(r"""["'\[{]""")]


class _Mark(Enum):
    CLOSER = auto()
    UNCLOSED = auto()
    """What follows a value whose closer the model left out."""
    END_OF_CALL = auto()


class _Spelling:
    def __init__(self, patterns: Patterns, argument: Argument, unclosed: Sequence[Rule]) -> None:
        self.types = set(argument.types)
        self.space = patterns.space_after(argument.before)
        self.closed = bool(argument.after.strip())
        closer = patterns.closer(argument.after, _Mark.CLOSER)
        is_tagged = patterns.markers.announces(argument.after)
        self.exits = Exits(
            [closer] * self.closed + list(unclosed if is_tagged or not self.closed else ())
        )
        self.escaped_exits = Exits([ESCAPE, closer])
        self.null = [Rule(_NULL + patterns.source(argument.after))]


class ListRules:
    def __init__(
        self, patterns: Patterns, calls: Calls, body: ArgumentList, stops: Sequence[Rule]
    ) -> None:
        """`stops` show that a call was given up, such as the start of another."""
        self._patterns, self._calls, self._body = patterns, calls, body
        self.escapes = body.escapes
        self.spelled = patterns.markers.spelled
        raw_quote = "" if calls.notation.quote in "'\"" else calls.notation.quote
        self.literals = Literals(patterns.markers.as_symbols(raw_quote), stops)
        # The longest come first, since `key=` is also how `key='` begins.
        spellings = sorted(body.spellings, key=lambda spelling: -len(spelling.before))
        argument = either(*(self._opening(form.before, capture=False) for form in spellings))
        ends = self._ends()
        spare = f"(?:{patterns.source(body.separator)})?"
        self.start = either(argument, *(spare + source for source, _ in ends))
        """A regular expression for whatever may follow a call's head."""
        another = (
            patterns.source(calls.opener + calls.head)
            if patterns.markers.announces(calls.opener + calls.head)
            else self.start
        )
        self.after_closer = [Rule(self.start), Rule(either(another, GAP + STOP))]
        unclosed = self._unclosed(either(*(self._opening(form.before) for form in spellings)))
        firsts = patterns.first(body.separator) + "".join(first for _, first in ends)
        unquoted = [Rule(ahead(self.start), _Mark.UNCLOSED, firsts)]
        self.next = [
            Rule(spare + ahead(source), _Mark.END_OF_CALL, first) for source, first in ends
        ]
        for form in spellings:
            spelling = _Spelling(patterns, form, unclosed if form.after.strip() else unquoted)
            self.next.append(
                Rule(self._opening(form.before), spelling, patterns.first(form.before))
            )
        self.after_stray_text = Exits([*self.next, *stops])

    def _opening(self, before: str, capture: bool = True) -> str:
        patterns = self._patterns
        source = patterns.source(before, capture, is_bare=before.startswith(KEY))
        lead, _, after_key = before.partition(KEY)
        if len(after_key.strip()) == 1 and "\n" in trailing_space(after_key):
            # Models leave out the bracket after a key, and then the line break ends it.
            start = patterns.source(lead + KEY + after_key, capture)
            source = start.removesuffix(patterns.source(after_key))
            source += either(patterns.source(after_key), r"(?=\n)")
        return f"(?:{patterns.source(self._body.separator)})?{source}"

    def _ends(self) -> list[tuple[str, str]]:
        """What shows that the arguments are over, each with its first character."""
        patterns, calls = self._patterns, self._calls
        markers = patterns.markers
        if markers.announces(ending := calls.tail + calls.closer):
            units = filter(markers.announces, markers.units(ending))
            return [(patterns.source(unit), patterns.first(unit)) for unit in units]
        # A bracket alone is too likely to be part of a string.
        atoms = [atom for atom in markers.atoms(ending) if atom.strip()]
        ends = [
            patterns.source("".join(atoms[:1])) + GAP + STOP,
            patterns.source("".join(atoms[:2])),
        ]
        if calls.separator is not None:
            ends.append(patterns.source(calls.tail + calls.separator + calls.head, is_bare=True))
        return [(either(*ends), patterns.first(ending))]

    def _unclosed(self, argument: str) -> list[Rule]:
        """A line that opens another argument or ends the call."""
        patterns, calls = self._patterns, self._calls
        units = patterns.markers.units(calls.tail + calls.closer)
        ends = [patterns.source(unit) + GAP + STOP for unit in units]
        if len(units) > 1:
            ends.append(patterns.source(units[0]) + patterns.source(units[1]))
        if calls.separator is not None:
            ends.append(patterns.source(calls.tail + calls.separator + calls.head))
        return [Rule(r"\n" + ahead(either(argument, *ends)), _Mark.UNCLOSED, "\n")]


class ListReader:
    """Reads the arguments of one call. Strings are passed on as they come, other values whole."""

    def __init__(
        self,
        rules: ListRules,
        cursor: Cursor,
        schema: schemas.Schema,
        emit: Emit,
        stray: Emit,
        is_enforced: bool,
    ) -> None:
        """`is_enforced`: a grammar wrote the call, so no closer is missing."""
        self._is_enforced = is_enforced
        self._rules = rules
        self._cursor = cursor
        self._schema = schema
        self._emit = emit
        self._stray = stray
        self._seen: set[str] = set()

    def read(self) -> Reading[bool]:
        """Stops before the call's tail, and says whether the arguments were whole."""
        cursor, rules = self._cursor, self._rules
        while True:
            found = yield from cursor.choose(rules.next)
            found = found or (yield from cursor.until(rules.after_stray_text, self._stray))
            if found and found.meaning is _Mark.END_OF_CALL:
                cursor.take(found)
                self._emit("}" if self._seen else "{}")
                return True
            if not found or not isinstance(found.meaning, _Spelling):
                return False
            cursor.take(found)
            key = found.hole("key")
            self._emit(f'{", " if self._seen else "{"}"{in_json_string(key)}": ')
            self._seen.add(key)
            if not (yield from self._value(key, found.meaning)):
                return False

    def _value(self, key: str, spelling: _Spelling) -> Reading[bool]:
        yield from self._cursor.skip(spelling.space)
        types = spelling.types
        if "string" in types and len(types) > 1:
            types = schemas.argument_types(self._schema, key)
        if types == {"string", "null"} and not (yield from self._cursor.choose(spelling.null)):
            types = {"string"}
        if types == {"string"} and spelling.closed:
            self._emit('"')
            if is_whole := (yield from self._string(spelling)):
                self._emit('"')
            return is_whole
        parts: list[str] = []
        # A template may leave strings without quotes, where the model itself writes them.
        if is_raw := spelling.closed or (
            "string" in types and not (yield from self._cursor.choose(_LITERAL))
        ):
            is_whole = yield from self._text(spelling, parts.append)
        else:
            is_whole = yield from self._rules.literals.scan(self._cursor, parts.append)
        text = "".join(parts)
        is_ambiguous = is_raw and "string" in spelling.types
        if is_ambiguous and text in schemas.argument_choices(self._schema, key):
            types = {"string"}
        self._emit(self._typed(text, types if is_ambiguous else set()) if is_whole else text)
        return is_whole

    def _string(self, spelling: _Spelling) -> Reading[bool]:
        cursor = self._cursor

        def emit(text: str) -> None:
            self._emit(in_json_string(self._rules.spelled(text)))

        if not self._rules.escapes:
            return (yield from self._text(spelling, emit))
        while found := (yield from cursor.until(spelling.escaped_exits, emit)):
            taken = cursor.take(found)
            if found.meaning is _Mark.CLOSER:
                return True
            self._emit(from_escaped(self._rules.spelled(taken)))
        return False

    def _text(self, spelling: _Spelling, emit: Emit) -> Reading[bool]:
        """Nothing is escaped, so a closer counts only before another argument or the call's end."""
        cursor = self._cursor
        is_exit = partial(self._is_exit, spelling)
        while found := (yield from cursor.until(spelling.exits, emit, is_exit)):
            taken = cursor.take(found)
            if found.meaning is _Mark.UNCLOSED:
                return True
            if (yield from cursor.choose(self._rules.after_closer)) or cursor.ended_in_a_rule:
                return True
            emit(taken)
        return False

    def _is_exit(self, spelling: _Spelling, found: Found) -> bool:
        if self._is_enforced and spelling.closed and found.meaning is _Mark.UNCLOSED:
            return False
        key = found.hole("key")
        return not key or (key in self._keys and key not in self._seen)

    @cached_property
    def _keys(self) -> set[str]:
        return schemas.argument_keys(self._schema)

    def _typed(self, text: str, types: set[str]) -> str:
        """The JSON reading of a value, unless `types` are given and forbid it. Else a string."""
        literals = self._rules.literals
        value = literals.as_typed_json(text, types) if types else literals.as_json(text)
        return value or f'"{in_json_string(self._rules.spelled(text))}"'
