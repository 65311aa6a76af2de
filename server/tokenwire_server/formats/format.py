"""A syntax together with a tokenizer: all that a request needs to read a turn."""

import secrets
import string
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Protocol

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.common import JSON_ARRAY
from tokenwire_server.formats.markers import Markers
from tokenwire_server.formats.reading.cursor import in_pieces
from tokenwire_server.formats.reading.guessed_thought import GuessedThought
from tokenwire_server.formats.reading.turn import TurnReader, TurnRules
from tokenwire_server.formats.stages import Phase, Recorder, Sink, Stage, Start, ThinkingStage
from tokenwire_server.formats.syntax import Delimiters, Syntax
from tokenwire_server.tokenizers.base import Tokenizer

_ALPHANUMERICS = string.ascii_letters + string.digits


class BorrowedCalls(Protocol):
    def parser(self, sink: Sink, tools: Sequence[Function]) -> Stage: ...


class BorrowedThinking(Protocol):
    block: Delimiters

    def parser(self, sink: Sink, answer: Stage, prompt_ids: Sequence[int]) -> ThinkingStage: ...


class Format:
    def __init__(
        self,
        syntax: Syntax,
        tokenizer: Tokenizer,
        calls: BorrowedCalls | None = None,
        thinking: BorrowedThinking | None = None,
    ) -> None:
        """`calls` and `thinking` are parsers of vLLM's, which read those parts in our place."""
        self.syntax = replace(syntax, thought=thinking.block, padding="\n") if thinking else syntax
        self.markers = Markers(tokenizer, self.syntax.patterns())
        self.reads_calls = bool(calls or syntax.calls)
        self.reads_whole_prompt = bool(thinking)
        self._tokenizer = tokenizer
        self._borrowed_calls = calls
        self._borrowed_thinking = thinking
        native = replace(syntax, thought=None) if thinking else syntax
        self._plain = TurnRules(replace(native, calls=()), self.markers)
        # A borrowed parser expects to see the markup around the calls for itself.
        self._with_tools = TurnRules(
            replace(native, answer=None, preamble=None) if calls else native, self.markers
        )
        blocks = [block for block in (self.syntax.thought, syntax.answer) if block]
        # Enough for a marker that is spelled one byte at a time, and the line breaks after it.
        self._tail_tokens = max((len(f"{a}{b}".encode()) + 4 for a, b in blocks), default=0)

    @cached_property
    def with_grammar(self) -> "Format":
        """This format, or if it has no grammar for calls, one that forces a JSON array."""
        if self.syntax.calls:
            return self
        syntax = replace(self.syntax, calls=(JSON_ARRAY,))
        return Format(syntax, self._tokenizer, None, self._borrowed_thinking)

    def new_call_id(self) -> str:
        if self.syntax.short_ids:
            return "".join(secrets.choice(_ALPHANUMERICS) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"

    def reader(
        self, sink: Sink, tools: Sequence[Function], start: Start, prompt_ids: Sequence[int] = ()
    ) -> ThinkingStage | None:
        """Reads calls only if there are `tools`. None if there is nothing to look for."""
        reader = self._reader(sink, tools, start, prompt_ids)
        # A thought is certain if the prompt has begun it, or if a grammar let it in as one.
        if not reader or not self.syntax.thought_is_guessed or start != Start():
            return reader
        unused = Recorder()
        return GuessedThought(
            TurnReader(self._plain, unused, unused, (), start),
            reader,
            lambda: self._without_thought._reader(sink, tools, start, prompt_ids) or sink,
        )

    @cached_property
    def _without_thought(self) -> "Format":
        return Format(replace(self.syntax, thought=None), self._tokenizer, self._borrowed_calls)

    def _reader(
        self, sink: Sink, tools: Sequence[Function], start: Start, prompt_ids: Sequence[int]
    ) -> ThinkingStage | None:
        rules = self._with_tools if tools else self._plain
        borrowed, thinking = self._borrowed_calls if tools else None, self._borrowed_thinking
        if not (rules.section_starts or borrowed or thinking):
            return None
        if thinking and start.phase is Phase.THINKING:
            start = start._replace(phase=Phase.THOUGHT)
        answer = borrowed.parser(sink, tools) if borrowed else sink
        reader = TurnReader(rules, sink, answer, tools, start)
        return thinking.parser(sink, reader, prompt_ids) if thinking else reader

    def start(self, prompt_ids: Sequence[int], continued: str, tools: Sequence[Function]) -> Start:
        """`continued` is the text of the final message, if the model is to go on with it."""
        if self.open_thought(continued) is not None:
            return Start(Phase.THINKING)
        if continued.strip():
            last_byte = self._tokenizer.pieces[prompt_ids[-1]][-1:]
            if not last_byte.isspace():  # The template may have trimmed the text.
                continued = continued.rstrip()
            return self._start_after(self.markers.as_symbols(continued), tools)
        if not self._tail_tokens:
            return Start()
        tail = b"".join(map(self._tokenizer.pieces.__getitem__, prompt_ids[-self._tail_tokens :]))
        return Start(self.phase_after(tail.decode(errors="ignore")))

    def phase_after(self, prompt: str) -> Phase:
        thought, answer, prompt = self.syntax.thought, self.syntax.answer, prompt.rstrip()
        if thought and prompt.endswith(thought.opener.strip()):
            return Phase.THINKING
        if answer and answer.opener:  # Here a thought's closer is also how an ordinary prompt ends.
            return Phase.WRITING if prompt.endswith(answer.opener.strip()) else Phase.UNDECIDED
        if thought and prompt.endswith(thought.closer.strip()):
            return Phase.THOUGHT
        return Phase.UNDECIDED

    def open_thought(self, text: str) -> str | None:
        """If the text opens a thought and does not close it, what follows the opener."""
        if not (block := self.syntax.thought) or block.closer.strip() in text:
            return None
        before, opener, rest = text.partition(block.opener.strip())
        return rest if opener and not before.strip() else None

    def read_spelled(self, text: str, tools: Sequence[Function], phase: Phase) -> Recorder:
        """Reads a whole turn from its text, taking whatever spells a marker for one."""
        recorder = Recorder()
        self._read(self.markers.as_symbols(text), tools, recorder, phase).finish(stopped=True)
        return recorder

    def _start_after(self, symbols: str, tools: Sequence[Function]) -> Start:
        reader = self._read(symbols, tools, Recorder(), Phase.UNDECIDED)
        if reader.thinking:
            return Start(Phase.THINKING)
        if tools and (pending := symbols[reader.undecided_from :]).strip():
            is_begun = reader.phase is Phase.CALLING or self.markers.announces(
                self.markers.spelled(pending)
            )
            return Start(Phase.CALLING if is_begun else Phase.WRITING, pending)
        is_between = (
            reader.phase in (Phase.THOUGHT, Phase.CALLING) and not self.syntax.wraps_sections
        )
        return Start(Phase.THOUGHT if is_between else Phase.WRITING)

    def _read(
        self, symbols: str, tools: Sequence[Function], sink: Sink, phase: Phase
    ) -> TurnReader:
        rules = self._with_tools if tools else self._plain
        reader = TurnReader(rules, sink, sink, tools, Start(phase))
        for piece in in_pieces(symbols):
            reader.feed(piece)
        return reader
