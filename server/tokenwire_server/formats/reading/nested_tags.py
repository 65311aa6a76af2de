"""Reads arguments in which arrays and objects are tags too, and passes them on as a JSON object."""

from enum import Enum, auto

from tokenwire_server.formats.markers import STOP
from tokenwire_server.formats.reading.cursor import Cursor, Emit, Exits, Found, Reading, Rule
from tokenwire_server.formats.reading.elements import Element, Expected, as_json
from tokenwire_server.formats.reading.literals import in_json_string
from tokenwire_server.formats.reading.patterns import GAP, Patterns, ahead, either
from tokenwire_server.formats.schemas import Schema
from tokenwire_server.formats.syntax import Calls, Delimiters, NestedTags

_MAX_DEPTH = 64  # Tags below this are text, so that no reply can exhaust the stack.


class _Mark(Enum):
    CLOSER = auto()
    END_OF_CALL = auto()
    ANOTHER_CALL = auto()


class _Tag:
    """One kind of tag. It is the meaning of the rule for its opener."""

    def __init__(self, patterns: Patterns, tags: Delimiters) -> None:
        opener, closer = tags
        self.opener = Rule(patterns.source(opener, capture=True), self, patterns.first(opener))
        self.space = patterns.space_after(opener)
        self.closer = Rule(patterns.source(closer, True), _Mark.CLOSER, patterns.first(closer))
        self.end_of_text = patterns.closer(closer, _Mark.CLOSER, capture=True)
        self.null = [Rule(f"(?:null|None)?{patterns.source(closer)}")]


class TagRules:
    def __init__(self, patterns: Patterns, calls: Calls, body: NestedTags) -> None:
        markers = patterns.markers
        self.spelled = markers.spelled
        self.omits_null = body.omits_null
        self.is_marked = bool(markers.shared_marker(body.member))
        """A marker begins every tag, so no text looks like one."""
        self.argument, self.member, self.item = tags = [
            _Tag(patterns, pair) for pair in (body.argument, body.member, body.item)
        ]
        as_member = self.member.opener.match(markers.as_symbols(body.item.opener))
        self.item_key = as_member["key"] if as_member else None
        """The key of a member whose tag is also that of an item."""
        ends = [part for part in (calls.tail, calls.closer) if part.strip()]
        self.ends = [patterns.rule(part, _Mark.END_OF_CALL) for part in ends]
        heads = filter(markers.announces, (calls.opener + calls.head, calls.head))
        exits = [*self.ends, *(patterns.rule(head, _Mark.ANOTHER_CALL) for head in heads)]
        # Closers come before openers, which would read their slash as the start of a key.
        self.among_arguments = [*exits, self.argument.closer, self.argument.opener]
        openers = [self.item.opener, self.member.opener]
        self.among_children = {
            tag: [tag.closer, *exits, *(other.closer for other in tags if other != tag), *openers]
            for tag in tags
        }
        self.after_stray_argument = Exits(self.among_arguments)
        self.after_stray_child = {tag: Exits(rules) for tag, rules in self.among_children.items()}
        self.after_text = {
            tag: Exits([tag.end_of_text, *(rules[1:] if self.is_marked else ())])
            for tag, rules in self.among_children.items()
        }
        self.start = either(*map(patterns.source, (body.argument.opener, *ends)))
        """A regular expression for whatever may follow a call's head."""
        others = map(patterns.source, (*body.argument, *body.member, *body.item))
        self.after_closer = [Rule(ahead(either(self.start, *others, GAP + STOP)))]


class TagReader:
    """Reads the arguments of one call. Strings are passed on as they come, other values whole."""

    def __init__(
        self,
        rules: TagRules,
        cursor: Cursor,
        schema: Schema,
        emit: Emit,
        stray: Emit,
        is_enforced: bool,
    ) -> None:
        """`is_enforced`: a grammar wrote the call, so no closer is missing."""
        self._rules = rules
        self._cursor = cursor
        self._expected = Expected([schema], schema)
        self._emit = emit
        self._stray = stray
        self._is_enforced = is_enforced
        self._open_keys: list[str | None] = []  # From the argument's to the innermost.

    def read(self) -> Reading[bool]:
        """Stops before the call's tail, and says whether the arguments were whole."""
        cursor, rules = self._cursor, self._rules
        seen: set[str] = set()

        def begin(key: str) -> None:
            self._emit(f'{", " if seen else "{"}"{in_json_string(key)}": ')
            seen.add(key)

        while True:
            found = yield from cursor.choose(rules.among_arguments)
            found = found or (yield from cursor.until(rules.after_stray_argument, self._stray))
            if not found or found.meaning is _Mark.ANOTHER_CALL:
                return False
            if found.meaning is _Mark.END_OF_CALL:
                break
            taken = cursor.take(found)
            if found.meaning is _Mark.CLOSER:
                self._stray(taken)
                continue
            begin(key := found.hole("key"))
            if not (yield from self._argument(key)):
                return False
        for key in self._expected.nulls_beside(seen) if rules.omits_null else ():
            begin(key)
            self._emit("null")
        self._emit("}" if seen else "{}")
        return True

    def _argument(self, key: str) -> Reading[bool]:
        element, expected = Element(key), self._expected.member(key)
        self._open_keys = [self._key_to_close(element, self._expected)]
        is_sent = yield from self._element(element, self._rules.argument, expected, may_send=True)
        if not is_sent:
            self._emit(as_json(element, expected, self._rules.omits_null))
        return element.is_closed

    def _element(
        self, element: Element, tag: _Tag, expected: Expected, may_send: bool = False
    ) -> Reading[bool]:
        """Reads on from the opener, and says whether it has passed the value on, as a string."""
        cursor, rules = self._cursor, self._rules
        yield from cursor.skip(tag.space)
        first = None
        may_nest = rules.is_marked or not expected.types.isdisjoint(("array", "object"))
        if may_nest and len(self._open_keys) < _MAX_DEPTH:
            first = yield from cursor.choose(rules.among_children[tag])
        is_sent = False
        if first and isinstance(first.meaning, _Tag):
            element.is_closed = yield from self._children(element, tag, expected)
        elif is_sent := may_send and (yield from self._is_string(tag, expected)):
            self._emit('"')
            element.is_closed = yield from self._text(tag, self._send_as_string)
            self._emit('"' * element.is_closed)
        else:
            parts: list[str] = []
            element.is_closed = yield from self._text(tag, parts.append)
            element.text = rules.spelled("".join(parts))
        return is_sent

    def _is_string(self, tag: _Tag, expected: Expected) -> Reading[bool]:
        if expected.types == {"string", "null"}:
            return not (yield from self._cursor.choose(tag.null))
        return expected.types == {"string"}

    def _send_as_string(self, text: str) -> None:
        self._emit(in_json_string(self._rules.spelled(text)))

    def _children(self, parent: Element, tag: _Tag, expected: Expected) -> Reading[bool]:
        cursor, rules = self._cursor, self._rules
        while True:
            found = yield from cursor.choose(rules.among_children[tag])
            found = found or (yield from cursor.until(rules.after_stray_child[tag], self._stray))
            if not found or not isinstance(found.meaning, _Tag):
                return self._close(found)
            cursor.take(found)
            is_item = found.meaning is rules.item
            child = Element(rules.item_key if is_item else found.hole("key"), is_item)
            inside = expected.member(child.key or "")
            if "array" in expected.types and (is_item or "object" not in expected.types):
                inside = expected.item(len(parent.children))
            parent.children.append(child)
            self._open_keys.append(self._key_to_close(child, expected))
            yield from self._element(child, found.meaning, inside)
            self._open_keys.pop()
            if not child.is_closed:
                return False

    def _text(self, tag: _Tag, emit: Emit) -> Reading[bool]:
        """Nothing is escaped, so a plain closer counts only with its key, and before a tag."""
        cursor, rules = self._cursor, self._rules
        while found := (yield from cursor.until(rules.after_text[tag], emit, self._is_exit)):
            if rules.is_marked:
                return self._close(found)
            taken = cursor.take(found)
            if (yield from cursor.choose(rules.after_closer)) or cursor.ended_in_a_rule:
                return True
            emit(taken)
        return False

    def _is_exit(self, found: Found) -> bool:
        return self._rules.is_marked or self._is_own(found)

    def _is_own(self, closer: Found) -> bool:
        own = self._open_keys[-1]
        return own is None or closer.hole("key") in ("", own)

    def _close(self, found: Found | None) -> bool:
        """Ends an element. A tag that belongs to one around it shows that a closer is missing."""
        if not found or found.meaning is _Mark.ANOTHER_CALL:
            return False
        if found.meaning is _Mark.CLOSER and (self._is_own(found) or not self._is_outer(found)):
            self._cursor.take(found)
        return True

    def _is_outer(self, closer: Found) -> bool:
        ends_call = any(end.match(closer.match[0]) for end in self._rules.ends)
        return ends_call or closer.hole("key") in self._open_keys

    def _key_to_close(self, element: Element, parent: Expected) -> str | None:
        """None for any. A grammar cannot make a closer repeat a key that the model chose."""
        return None if self._is_enforced and element.key not in parent.keys else element.key
