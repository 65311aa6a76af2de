"""Reads calls written as JSON objects, passing the arguments on unchanged as they arrive."""

import json
from collections.abc import Collection, Sequence
from enum import Enum, auto

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.base import MarkerParser, ToolFormat, arguments_schema, repeated
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.stages import Piece, Sink, Stage


class ValueEnd:
    """Finds the end of one JSON value without judging what is in it."""

    def __init__(self) -> None:
        self.in_string = False
        self._escaped = False
        self._depth = 0

    def find(self, text: str, start: int = 0) -> int | None:
        """Takes more of the value. Returns the position just past it, once it is complete."""
        for index in range(start, len(text)):
            character = text[index]
            if self._escaped:
                self._escaped = False
            elif self.in_string:
                self._escaped = character == "\\"
                self.in_string = character != '"'
                if not self.in_string and not self._depth:
                    return index + 1
            elif character == '"':
                self.in_string = True
            elif character in "{[":
                self._depth += 1
            elif not self._depth and character in ",}]":  # Ends a number, true, false or null.
                return index
            elif character in "}]":
                self._depth -= 1
                if not self._depth:
                    return index + 1
        return None


class _Expect(Enum):
    BRACE = auto()
    KEY = auto()
    COLON = auto()
    VALUE = auto()


class JsonCall:
    """One `{"name": ..., "arguments": ...}`, with its keys in any order."""

    def __init__(self, sink: Sink, lead: str = "", names: Collection[str] | None = None) -> None:
        """`lead` is the text that announced the call. A name outside `names` makes it no call."""
        self._sink = sink
        self._names = names
        self._raw = [lead]
        self._expect = _Expect.BRACE
        self._value: ValueEnd | None = None
        self._parts: list[str] = []
        self._key: object = None
        self._streaming = False
        self._arguments: str | None = None
        self.named = False
        self.done = False

    @property
    def in_string(self) -> bool:
        return self._value is not None and self._value.in_string

    def feed(self, text: str) -> str:
        """Returns what follows the object, once it has ended or proved to be none."""
        index = 0
        while index < len(text) and not self.done:
            index = self._read_value(text, index) if self._value else self._punctuation(text, index)
        if not self.named:
            self._raw.append(text[:index])
        if self.done:
            self.abandon()
        return text[index:]

    def abandon(self) -> None:
        if not self.named:
            self._sink.feed("".join(self._raw))
            self._raw.clear()

    def _punctuation(self, text: str, index: int) -> int:
        character = text[index]
        match self._expect, character:
            case _ if character.isspace():
                pass
            case (_Expect.BRACE, "{") | (_Expect.KEY, ","):
                self._expect = _Expect.KEY
            case _Expect.COLON, ":":
                self._expect = _Expect.VALUE
            case _Expect.KEY, "}":
                self.done = True
                if self.named and self._arguments is None:
                    self._sink.arguments("{}")
            case (_Expect.KEY, '"') | (_Expect.VALUE, _):
                self._value, self._parts = ValueEnd(), []
                self._streaming = self.named and self._in_arguments and character not in '"n'
                return index
            case _:
                self.done = True
                return index
        return index + 1

    @property
    def _in_arguments(self) -> bool:
        is_first = self._expect is _Expect.VALUE and self._arguments is None
        return is_first and self._key in ("arguments", "parameters")

    def _read_value(self, text: str, index: int) -> int:
        assert self._value
        end = self._value.find(text, index)
        (self._sink.arguments if self._streaming else self._parts.append)(text[index:end])
        if end is None:
            return len(text)
        self._value, raw = None, "".join(self._parts)
        if self._expect is _Expect.KEY:
            self._key, self._expect = _string(raw), _Expect.COLON
            return end
        if self._in_arguments:
            self._arguments = "" if self._streaming else _arguments_text(raw)
            if self.named:
                self._sink.arguments(self._arguments)
        elif self._key == "name" and not self.named:
            self._begin(_string(raw))
        self._expect = _Expect.KEY
        return end

    def _begin(self, name: str | None) -> None:
        if not name or (self._names is not None and name not in self._names):
            self.done = True
            return
        self.named = True
        self._sink.begin_call(name)
        self._sink.arguments(self._arguments or "")


def _arguments_text(raw: str) -> str:
    """Some models quote the whole object, and some write "" or null where there is none."""
    text = raw if (quoted := _string(raw)) is None else quoted
    return "{}" if text.strip() in ("", "null") else text


def _string(raw: str) -> str | None:
    try:
        return str(json.loads(raw, strict=False)).encode().decode() if raw[:1] == '"' else None
    except ValueError:  # Also half of a surrogate pair.
        return None


class JsonCalls:
    """Several such objects with separators between them, and maybe a bracket that ends them."""

    def __init__(self, sink: Sink, lead: str = "", names: Collection[str] | None = None) -> None:
        self._sink = sink
        self._names = names
        self._lead = [lead]
        self._call: JsonCall | None = None
        self.found_any = False
        self.done = False

    @property
    def in_string(self) -> bool:
        return self._call is not None and self._call.in_string

    def feed(self, text: str) -> str:
        """Returns what follows the calls, once they have ended."""
        while text and not self.done:
            if self._call:
                text = self._call.feed(text)
                self.found_any = self.found_any or self._call.named
                if self._call.done:
                    self.done, self._call = not self._call.named, None
            elif text[0] == "{":
                self._call = JsonCall(self._sink, "".join(self._lead), self._names)
                self._lead.clear()
            elif text[0].isspace() or text[0] in (",;" if self.found_any else "["):
                self._lead.append(text[0])
                text = text[1:]
            else:
                if self.found_any and text[0] == "]":
                    text, self._lead = text[1:], []
                self.done = True
                self._sink.feed("".join(self._lead))
        return text

    def abandon(self) -> None:
        if self._call:
            self._call.abandon()
        elif not self.found_any and not self.done:
            self._sink.feed("".join(self._lead))
        self.done = True


def call_object(grammar: Grammar, tools: Sequence[Function], key: str = "arguments") -> str:
    def one(tool: Function) -> str:
        opening = grammar.text(f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "{key}": ')
        return f'{opening} {grammar.json(arguments_schema(tool))} "}}"'

    return grammar.one_of(map(one, tools))


class BareJsonParser(MarkerParser):
    """For replies that are calls from their first character on, or else are an answer."""

    def __init__(self, format: ToolFormat, sink: Sink, tools: Sequence[Function]) -> None:
        super().__init__(format.markers, sink)
        self._calls = JsonCalls(sink, names={tool.name for tool in tools})

    def take(self, piece: Piece) -> None:
        if self._calls.done:
            self.sink.feed(piece.text)
        elif not piece.marker or self._calls.in_string:
            self.sink.feed(self._calls.feed(piece.marker or piece.text))

    def end_call(self) -> None:
        self._calls.abandon()


class JsonArrayFormat(ToolFormat):
    """A bare array of calls: how calls are forced where a model's own format has no grammar."""

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return BareJsonParser(self, sink, tools)

    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        calls = repeated(call_object(grammar, tools), '", "', several)
        return f'"[" {calls} "]"'
