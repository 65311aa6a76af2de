"""Qwen's XML: `<tool_call><function=name><parameter=key>value</parameter>...`.

Values are bare text, so the tool's schema decides which of them are strings.
"""

import json
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.base import MarkerParser, ToolFormat, repeated
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.hermes import CLOSE, OPEN
from tokenwire_server.formats.stages import Markers, Piece, Sink, Stage

FUNCTION, END_FUNCTION = "<function=", "</function>"
PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As templates print them.


class Qwen3XmlFormat(ToolFormat):
    spellings = (OPEN, CLOSE, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)
    needs_schemas = True

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return _Parser(self.markers, sink, {tool.name: tool.parameters or {} for tool in tools})

    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        body = grammar.one_of(_function_grammar(grammar, tool) for tool in tools)
        call = f'{grammar.marker(OPEN)} "\\n" {body} "\\n" {grammar.marker(CLOSE)}'
        return repeated(call, '"\\n"', several)


def _function_grammar(grammar: Grammar, tool: Function) -> str:
    schema = tool.parameters or {}
    if schema.keys() & {"anyOf", "oneOf", "allOf", "$ref"}:
        problem = f"{tool.name!r} must list its properties for this model's format to enforce them"
        raise UnsupportedError(problem, field="tools")
    parts = [grammar.marker(FUNCTION), grammar.text(f"{tool.name}>\n")]
    for key, own in _properties(schema).items():
        value = _value_grammar(grammar, own, schema)
        opening = grammar.text(f"{key}>\n")
        optional = "" if key in (schema.get("required") or ()) else "?"
        parts.append(f'({grammar.marker(PARAMETER)} {opening} {value} "\\n"){optional}')
    return " ".join([*parts, grammar.marker(END_FUNCTION)])


def _value_grammar(grammar: Grammar, own: Any, root: Mapping[str, Any]) -> str:
    """A value, and the marker that ends it."""
    end = f'"\\n" {grammar.marker(END_PARAMETER)}'
    shared = {key: root[key] for key in ("$defs", "definitions") if key in root}
    options = []
    for branch in _branches(own, root):
        if branch.get("type") != "string" and not _is_string_enum(branch):
            options.append(f"{grammar.json({**shared, **branch})} {end}")
        elif _is_string_enum(branch):
            options += [f"{grammar.text(text)} {end}" for text in _listed(branch)]
        elif "pattern" in branch:
            pattern = str(branch["pattern"]).removeprefix("^").removesuffix("$")
            options.append(f"{grammar.regex(pattern)} {end}")
        elif branch.keys() & {"minLength", "maxLength"}:
            counts = f"{branch.get('minLength', 0)},{branch.get('maxLength', '')}"
            options.append(f"{grammar.regex(f'[^<]{{{counts}}}')} {end}")
        else:
            options.append(grammar.text_through(END_PARAMETER))
    return grammar.one_of(options)


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def _branches(schema: Any, root: Mapping[str, Any], follow: bool = True) -> list[dict[str, Any]]:
    """The alternatives of a schema, each of one type, with references followed one level."""
    if not isinstance(schema, dict):
        return [{}]
    if follow and isinstance(reference := schema.get("$ref"), str):
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        return _branches(target, root, follow=False) if target else [schema]
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        return [branch for option in options for branch in _branches(option, root, follow)]
    if isinstance(types := schema.get("type"), list):
        return [{**schema, "type": name} for name in types]
    return [schema]


def _listed(branch: Mapping[str, Any]) -> list[Any]:
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else []


def _is_string_enum(branch: Mapping[str, Any]) -> bool:
    return bool(_listed(branch)) and all(isinstance(value, str) for value in _listed(branch))


class _State(Enum):
    TEXT = auto()
    OPENED = auto()
    NAME = auto()
    BODY = auto()
    KEY = auto()
    VALUE = auto()
    CLOSING = auto()


class _Parser(MarkerParser):
    def __init__(self, markers: Markers, sink: Sink, schemas: Mapping[str, Any]) -> None:
        super().__init__(markers, sink)
        self._schemas = schemas
        self._state = _State.TEXT
        self._lead: list[str] = []  # What goes back to the answer if no name comes.
        self._word: list[str] = []
        self._schema: Mapping[str, Any] = {}
        self._separator = ""
        self._value = _Value(sink, [])

    def take(self, piece: Piece) -> None:
        state, marker = self._state, piece.marker
        if state is _State.VALUE and marker != END_PARAMETER:
            self._value.feed(marker or piece.text)
        elif state is _State.VALUE:
            self._value.close()
            self._state = _State.BODY
        elif state in (_State.NAME, _State.KEY) and not marker:
            self._read_word(piece.text)
        elif state is _State.BODY and marker == PARAMETER:
            self._state, self._word = _State.KEY, []
        elif state is _State.BODY and marker in (END_FUNCTION, CLOSE):
            self.sink.arguments("}" if self._separator else "{}")
            self._state = _State.CLOSING if marker == END_FUNCTION else _State.TEXT
        elif state in (_State.OPENED, _State.CLOSING) and marker == FUNCTION:
            self._lead.append(piece.text)
            self._state, self._word = _State.NAME, []
        elif state is _State.CLOSING and marker == CLOSE:
            self._state = _State.TEXT
        elif marker == OPEN:
            self.end_call()
            self._state, self._lead = _State.OPENED, [piece.text]
        elif state is not _State.TEXT and not marker and not piece.text.strip():
            self._lead.append(piece.text if state is _State.OPENED else "")
        else:
            if state is not _State.BODY:
                self.end_call()
            self.sink.feed(piece.text)

    def end_call(self) -> None:
        if self._state in (_State.OPENED, _State.NAME):
            self.sink.feed("".join(self._lead + (self._word if self._state is _State.NAME else [])))
        elif self._state is _State.VALUE:
            self._value.cut_off()
        self._state, self._lead = _State.TEXT, []

    def _read_word(self, text: str) -> None:
        before, found, after = text.partition(">")
        self._word.append(before)
        if not found:
            return
        word = "".join(self._word).strip()
        if self._state is _State.KEY:
            self.sink.arguments(f"{self._separator or '{'}{json.dumps(word, ensure_ascii=False)}: ")
            branches = _branches(_properties(self._schema).get(word), self._schema)
            self._state, self._separator = _State.VALUE, ", "
            self._value = _Value(self.sink, branches)
        elif word:
            self.sink.begin_call(word)
            self._state, self._separator, self._lead = _State.BODY, "", []
            self._schema = self._schemas.get(word, {})
        else:
            self._word.append(found)
            self.end_call()
        self.take(Piece(after))


class _Value:
    """One parameter's text, less the line break at each end. A string is passed on as it comes."""

    def __init__(self, sink: Sink, branches: list[dict[str, Any]]) -> None:
        self._sink = sink
        self._types = {"string" if _is_string_enum(b) else str(b.get("type")) for b in branches}
        self._is_string = self._types == {"string"}
        self._parts: list[str] = []
        self._started = False
        self._held = ""
        if self._is_string:
            sink.arguments('"')

    def feed(self, text: str) -> None:
        if not text:
            return
        text = self._held + (text if self._started else text.removeprefix("\n"))
        self._started = True
        text, self._held = text.removesuffix("\n"), "\n" * text.endswith("\n")
        if self._is_string:
            self._sink.arguments(json.dumps(text, ensure_ascii=False)[1:-1])
        else:
            self._parts.append(text)

    def close(self) -> None:
        self._sink.arguments('"' if self._is_string else self._as_json("".join(self._parts)))

    def cut_off(self) -> None:
        self._sink.arguments("".join(self._parts))

    def _as_json(self, text: str) -> str:
        candidate = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            json.loads(candidate, parse_constant=int)  # NaN and Infinity are not JSON.
        except (ValueError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        if self._types == {"string", "null"} and candidate != "null":
            return json.dumps(text, ensure_ascii=False)
        return candidate
