"""Mistral: `[TOOL_CALLS]` and a JSON array until version 7, then `[TOOL_CALLS]name[ARGS]{...}`."""

import secrets
import string
from collections.abc import Sequence
from enum import Enum, auto

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.base import MarkerParser, ToolFormat, arguments_schema, repeated
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.json_calls import JsonCalls, ValueEnd, call_object
from tokenwire_server.formats.stages import Markers, Piece, Sink, Stage

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ALPHANUMERICS = string.ascii_letters + string.digits


class MistralFormat(ToolFormat):
    spellings = (CALLS, CALL_ID, ARGS)

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return _Parser(self.markers, sink)

    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        opener = grammar.marker(CALLS)
        version = getattr(self.tokenizer, "version", 11 if self.tokenizer.token_id(ARGS) else 3)
        if version < 11:
            calls = repeated(call_object(grammar, tools), '", "', several)
            return f'{opener} " "? "[" {calls} "]"'
        call = grammar.one_of(
            " ".join(
                [
                    grammar.text(tool.name),
                    grammar.marker(ARGS),
                    grammar.json(arguments_schema(tool)),
                ]
            )
            for tool in tools
        )
        return f"{opener} {repeated(call, opener, several)}"

    def new_call_id(self) -> str:
        return "".join(secrets.choice(_ALPHANUMERICS) for _ in range(9))


class _State(Enum):
    TEXT = auto()
    OPENED = auto()
    ARRAY = auto()
    NAME = auto()
    ARGUMENTS = auto()


class _Parser(MarkerParser):
    def __init__(self, markers: Markers, sink: Sink) -> None:
        super().__init__(markers, sink)
        self._state = _State.TEXT
        self._header: list[Piece] = []  # From [TOOL_CALLS] to the arguments.
        self._array = JsonCalls(sink)
        self._arguments = ValueEnd()

    def take(self, piece: Piece) -> None:
        state = self._state
        if piece.marker == CALLS and not self._in_string:
            self.end_call()
            self._state, self._header = _State.OPENED, [piece]
        elif state is _State.TEXT:
            self.sink.feed(piece.text)
        elif state is _State.ARRAY:
            self.sink.feed(self._array.feed(piece.marker or piece.text))
        elif state is _State.ARGUMENTS:
            self._read_arguments(piece.marker or piece.text)
        elif state is _State.OPENED and not piece.marker and piece.text.lstrip().startswith("["):
            self._state, self._array = _State.ARRAY, JsonCalls(self.sink, self._header_text())
            self.take(piece)
        else:
            self._read_header(piece)

    def end_call(self) -> None:
        if self._state is _State.ARRAY:
            self._array.abandon()
        elif self._state in (_State.OPENED, _State.NAME):
            self.sink.feed(self._header_text())
        self._state = _State.TEXT

    @property
    def _in_string(self) -> bool:
        if self._state is _State.ARRAY:
            return self._array.in_string
        return self._state is _State.ARGUMENTS and self._arguments.in_string

    def _read_header(self, piece: Piece) -> None:
        before, brace, after = ("", "", "") if piece.marker else piece.text.partition("{")
        if piece.marker != ARGS and not brace:
            self._header.append(piece)
            if piece.text.strip():
                self._state = _State.NAME
            return
        self._header.append(Piece(before))
        header = "".join("\0" if p.marker == CALL_ID else p.text for p in self._header[1:])
        name, _, call_id = map(str.strip, header.partition("\0"))
        if not name:
            self.end_call()
            self.sink.feed(brace + after)
            return
        self.sink.begin_call(name, call_id if len(call_id) == 9 and call_id.isalnum() else None)
        self._state, self._arguments = _State.ARGUMENTS, ValueEnd()
        self._read_arguments(brace + after)

    def _read_arguments(self, text: str) -> None:
        end = self._arguments.find(text)
        self.sink.arguments(text[:end])
        if end is not None:
            self._state = _State.TEXT
            self.sink.feed(text[end:])

    def _header_text(self) -> str:
        return "".join(piece.text for piece in self._header)
