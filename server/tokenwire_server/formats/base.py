"""The contract of a tool-call format."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.stages import Markers, Piece, Scanner, Sink, Stage
from tokenwire_server.tokenizers.base import Tokenizer


class ToolFormat(ABC):
    spellings: ClassVar[tuple[str, ...]] = ()
    """The format's markers. The first one opens a call."""
    has_grammar: ClassVar[bool] = True
    needs_schemas: ClassVar[bool] = False
    """Whether its grammar needs a tool's properties even if the tool is not strict."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.markers = Markers(tokenizer, self.spellings)

    @abstractmethod
    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage: ...

    @abstractmethod
    def calls(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        """A grammar for one call, or for one or more, from the opening marker on."""

    def calls_or_text(self, grammar: Grammar, tools: Sequence[Function], several: bool) -> str:
        """A grammar for any answer, in which calls are valid."""
        calls = self.calls(grammar, tools, several)
        opener = grammar.marker(self.spellings[0])
        after_text = grammar.text_through(self.spellings[0]) + calls.removeprefix(opener)
        return grammar.one_of([grammar.text_without(self.spellings[0]), after_text])

    def new_call_id(self) -> str:
        return f"call_{secrets.token_hex(12)}"


class MarkerParser(ABC):
    """A parser that sees a reply as markers and the texts between them."""

    def __init__(self, markers: Markers, sink: Sink) -> None:
        self._scanner = Scanner(markers)
        self.sink = sink

    def feed(self, text: str, token_id: int | None = None) -> None:
        for piece in self._scanner.scan(text, token_id):
            self.take(piece)

    def finish(self) -> None:
        for piece in self._scanner.flush():
            self.take(piece)
        self.end_call()
        self.sink.finish()

    @abstractmethod
    def take(self, piece: Piece) -> None: ...

    @abstractmethod
    def end_call(self) -> None:
        """Leaves any open call. If it never got a name, its text goes to the answer."""


def arguments_schema(tool: Function) -> dict[str, Any]:
    """As in OpenAI's API, arguments are an object with only the properties that are listed."""
    schema = {"type": "object", **(tool.parameters or {"properties": {}})}
    return {"additionalProperties": False, **schema} if "properties" in schema else schema


def repeated(call: str, separator: str, several: bool) -> str:
    return f"{call} ({separator} {call})*" if several else call
