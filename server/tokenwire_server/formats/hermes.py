"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`."""

from collections.abc import Sequence

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.base import MarkerParser, ToolFormat, repeated
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.json_calls import JsonCalls, call_object
from tokenwire_server.formats.stages import Markers, Piece, Sink, Stage

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class HermesFormat(ToolFormat):
    spellings = (OPEN, CLOSE)

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return _Parser(self.markers, sink)

    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        body = call_object(grammar, tools)
        call = f'{grammar.marker(OPEN)} "\\n" {body} "\\n" {grammar.marker(CLOSE)}'
        return repeated(call, '"\\n"', several)


class _Parser(MarkerParser):
    def __init__(self, markers: Markers, sink: Sink) -> None:
        super().__init__(markers, sink)
        self._calls: JsonCalls | None = None

    def take(self, piece: Piece) -> None:
        calls = self._calls
        if calls and (not piece.marker or calls.in_string):
            self.sink.feed(calls.feed(piece.marker or piece.text))
        elif piece.marker == OPEN:
            self.end_call()
            self._calls = JsonCalls(self.sink, piece.text)
        else:
            self.end_call()
            if not (calls and calls.found_any):
                self.sink.feed(piece.text)

    def end_call(self) -> None:
        if self._calls:
            self._calls.abandon()
        self._calls = None
