"""Tells the thinking at the start of a reply from the answer."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import Protocol

from tokenwire_server.formats.grammar import Grammar
from tokenwire_server.formats.stages import Markers, Piece, Scanner, Sink, Stage, Trimmer
from tokenwire_server.tokenizers.base import Tokenizer

_TAIL_TOKENS = 12  # Enough for a marker spelled one byte at a time, and its line breaks.


class Phase(Enum):
    UNDECIDED = auto()
    THINKING = auto()
    ANSWERING = auto()


class ReasoningStage(Stage, Protocol):
    @property
    def thinking(self) -> bool: ...


class ThinkingBlock:
    """Reasoning between two markers. A block that never closes stays reasoning."""

    def __init__(self, tokenizer: Tokenizer, opener: str, closer: str, padded: bool) -> None:
        """`padded`: line breaks beside the markers are layout, not text."""
        self.opener, self.closer = opener, closer
        self.padding = "\n" if padded else ""
        self.markers = Markers(tokenizer, (opener, closer))
        self._pieces = tokenizer.pieces

    def phase_after(self, prompt_ids: Sequence[int], continued: str | None) -> Phase:
        """`continued` is the text of the final message, if the model is to continue it."""
        if continued and continued.strip():
            is_open = continued.lstrip().startswith(self.opener) and self.closer not in continued
            return Phase.THINKING if is_open else Phase.ANSWERING
        tail = b"".join(self._pieces[token_id] for token_id in prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(self.opener.encode()):
            return Phase.THINKING
        return Phase.ANSWERING if tail.endswith(self.closer.encode()) else Phase.UNDECIDED

    def grammar(self, grammar: Grammar, phase: Phase) -> str:
        """What may come before a constrained answer."""
        if phase is Phase.ANSWERING:
            return ""
        rest = grammar.text_through(self.closer) + (' ("\\n" | "\\n\\n")?' if self.padding else "")
        return rest if phase is Phase.THINKING else f"({grammar.marker(self.opener)} {rest})?"

    def parser(
        self, sink: Sink, answer: Stage, phase: Phase, prompt_ids: Sequence[int]
    ) -> ReasoningStage:
        return _Parser(self, sink, answer, phase)


class _Parser:
    def __init__(self, block: ThinkingBlock, sink: Sink, answer: Stage, phase: Phase) -> None:
        self._block = block
        self._sink = sink
        self._answer = answer
        self._phase = phase
        self._scanner = Scanner(block.markers)
        self._reasoning = Trimmer(block.padding)
        self._leading: list[Piece] = []
        self._after_closer = False

    @property
    def thinking(self) -> bool:
        return self._phase is Phase.THINKING

    def feed(self, text: str, token_id: int | None = None) -> None:
        if self._phase is Phase.ANSWERING:
            self._pass_on(text, token_id)
            return
        for piece in self._scanner.scan(text, token_id):
            self._take(piece)
        if self._phase is Phase.ANSWERING:  # type: ignore[comparison-overlap]
            self._flush()

    def finish(self) -> None:
        self._flush()
        if self._phase is Phase.UNDECIDED:
            self._begin_answer()
        self._answer.finish()

    def _flush(self) -> None:
        for piece in self._scanner.flush():
            self._take(piece)

    def _take(self, piece: Piece) -> None:
        if self._phase is Phase.ANSWERING:
            self._pass_on(piece.text, piece.token_id)
        elif self._phase is Phase.THINKING:
            if piece.marker == self._block.closer:
                self._phase, self._after_closer = Phase.ANSWERING, True
            else:
                self._sink.reasoning(self._reasoning.feed(piece.text))
        elif piece.marker == self._block.opener:
            self._phase = Phase.THINKING
        else:
            self._leading.append(piece)
            if piece.text.strip():
                self._begin_answer()

    def _begin_answer(self) -> None:
        self._phase = Phase.ANSWERING
        for piece in self._leading:
            self._pass_on(piece.text, piece.token_id)

    def _pass_on(self, text: str, token_id: int | None) -> None:
        if self._after_closer:
            text = text.lstrip(self._block.padding)
            self._after_closer = not text
        self._answer.feed(text, token_id)
