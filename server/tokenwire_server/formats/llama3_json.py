"""Llama 3: the whole reply is `{"name": ..., "parameters": ...}`, maybe after `<|python_tag|>`."""

from collections.abc import Sequence

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.base import ToolFormat
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.json_calls import BareJsonParser, call_object
from tokenwire_server.formats.stages import Sink, Stage


class Llama3JsonFormat(ToolFormat):
    spellings = ("<|python_tag|>",)

    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage:
        return BareJsonParser(self, sink, tools)

    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        # Always one: Llama's template refuses a history with two calls in a turn.
        return f"{grammar.marker(self.spellings[0])}? {call_object(grammar, tools, 'parameters')}"

    def calls_or_text(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        text = grammar.regex(r"\s*([^\s{\[<](?s:.)*)?")
        return grammar.one_of([text, self.calls(grammar, tools, several)])
