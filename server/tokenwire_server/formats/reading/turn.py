"""Reads a whole turn: its thoughts, texts and calls, in the order that the model writes them."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.markers import STOP, Markers
from tokenwire_server.formats.reading.calls import CallOpening, CallReader, CallRules, text_exits
from tokenwire_server.formats.reading.cursor import (
    Cursor,
    Emit,
    Exits,
    Found,
    Reading,
    Rule,
    in_pieces,
)
from tokenwire_server.formats.reading.patterns import GAP, Patterns, ahead
from tokenwire_server.formats.stages import Phase, Recorder, Sink, Stage, Start, Trimmer
from tokenwire_server.formats.syntax import Syntax

_NOTHING_MORE = Rule(GAP + STOP)


class _Mark(Enum):
    THOUGHT = auto()
    NO_THOUGHT = auto()
    END_OF_TEXT = auto()


class _TextStart(NamedTuple):
    space: list[Rule]


class TurnRules:
    """All the rules for one syntax. They are compiled once, and shared by its readers."""

    def __init__(self, syntax: Syntax, markers: Markers) -> None:
        patterns = Patterns(markers)
        self.markers = markers
        self.padding = syntax.padding
        calls = [CallRules(patterns, variant) for variant in syntax.calls]
        blocks = [block for block in (syntax.answer, syntax.preamble) if block]
        openers = {block.opener for block in blocks if block.opener.strip()}
        openers.update(syntax.other_answer_openers if blocks else ())
        closers = {block.closer for block in blocks if block.closer.strip()}
        self.section_starts = [rule for variant in calls for rule in variant.starts]
        if thought := syntax.thought:
            self.section_starts.append(patterns.rule(thought.opener, _Mark.THOUGHT))
            if syntax.lone_closer and not syntax.wraps_sections:
                self.section_starts.append(patterns.rule(thought.closer, _Mark.NO_THOUGHT))
            # After the first thought, an opener that a reader could see is the answer's text.
            is_hidden = markers.units(thought.opener)[0] in markers.special
            self.reopens_thoughts = syntax.wraps_sections or is_hidden
            self.end_of_thought = Exits([patterns.rule(thought.closer)])
            if syntax.wraps_sections:  # Here the same markup leads from any section to the next.
                closers.add(thought.closer)
        ends = []
        if (answer := syntax.answer) and not answer.opener:
            closers.discard(answer.closer)
            ends.append(patterns.closer(answer.closer, _Mark.END_OF_TEXT, GAP + ahead(STOP)))
        ends += [patterns.closer(closer, _Mark.END_OF_TEXT) for closer in _longest_first(closers)]
        self.section_starts += [
            patterns.rule(opener, _TextStart(patterns.space_after(opener)))
            for opener in _longest_first(openers)
        ] + ends
        self.calls_in_text = text_exits(calls)
        self.start_of_draft = Exits(self.calls_in_text)
        self.end_of_text = Exits([*self.calls_in_text, *ends])


def _longest_first(patterns: set[str]) -> list[str]:
    return sorted(patterns, key=lambda pattern: (-len(pattern), pattern))


class TurnReader:
    """Whatever breaks the syntax is passed on as text."""

    def __init__(
        self, rules: TurnRules, sink: Sink, answer: Stage, tools: Sequence[Function], start: Start
    ) -> None:
        """The answer's text goes to `answer`, which is the sink unless another parser follows."""
        self._rules = rules
        self._sink = sink
        self._answer = answer
        self._tools = {tool.name: tool.parameters or {} for tool in tools}
        self._by_id = rules.markers.by_id
        self._shown = dict(rules.markers.spellings)  # For symbols that prove to be text.
        self._cursor = Cursor()
        self._calls = CallReader(
            self._cursor, self._tools, sink, self._arguments, self._say, start.is_enforced
        )
        self._stopped = False
        self._in_prompt = len(start.pending)
        self._call_offset = 0
        self.phase = Phase.UNDECIDED if start.pending else start.phase
        self._reading: Reading[None] | None = self._turn()
        for piece in in_pieces(start.pending):
            self.feed(piece)

    @property
    def thinking(self) -> bool:
        return self.phase is Phase.THINKING

    @property
    def undecided_from(self) -> int:
        """Where an unfinished run of calls began, or else where the text that is held begins."""
        is_open = self.phase is Phase.CALLING and not self._calls.may_be_over
        return self._call_offset if is_open else self._cursor.offset

    def feed(self, text: str, token_id: int | None = None) -> None:
        if not self._reading:
            self._answer.feed(text, token_id)
        elif token_id in self._by_id:
            spelling, symbol = self._by_id[token_id]
            self._shown[ord(symbol)] = spelling if text else ""
            self._advance(text.removesuffix(spelling) + symbol, text, token_id)
        elif text:
            if not self._cursor.pass_on(text):
                self._advance(text, text, token_id)
        elif not self.thinking:
            self._answer.feed(text, token_id)

    def finish(self, stopped: bool) -> None:
        self._stopped = stopped
        if self._reading:
            self._cursor.end(stopped)
            self._advance("", "", None)
        self._answer.finish(stopped)

    def _advance(self, symbols: str, text: str, token_id: int | None) -> None:
        assert self._reading
        self._cursor.push(symbols)
        if next(self._reading, self) is self:  # From here on, tokens pass straight through.
            self._reading = None
            rest = self._new(self._cursor.take_all()).translate(self._shown)
            if rest.endswith(text):
                self._answer.feed(rest.removesuffix(text))
                self._answer.feed(text, token_id)
            else:
                self._answer.feed(rest)

    def _turn(self) -> Reading[None]:
        cursor, rules = self._cursor, self._rules
        if self.phase is Phase.THINKING:
            yield from self._thought()
        while not cursor.exhausted:
            if self.phase is not Phase.WRITING:
                found = yield from cursor.choose(rules.section_starts, self._may_start)
            elif rules.end_of_text.by_first:
                found = yield from cursor.until(rules.end_of_text, self._say, self._calls.accepts)
            else:
                return
            if found:
                yield from self._section(found)
            else:
                self.phase = Phase.WRITING

    def _may_start(self, found: Found) -> bool:
        if found.meaning is _Mark.THOUGHT:
            return self.phase is Phase.UNDECIDED or self._rules.reopens_thoughts
        if found.meaning is _Mark.NO_THOUGHT:
            return self.phase is Phase.UNDECIDED
        return self._calls.accepts(found)

    def _section(self, found: Found) -> Reading[None]:
        cursor, count = self._cursor, self._calls.count
        if isinstance(found.meaning, CallOpening):
            self.phase, self._call_offset = Phase.CALLING, cursor.offset
            yield from self._calls.read(found)
            self.phase = Phase.THOUGHT if self._calls.count > count else Phase.WRITING
            return
        cursor.take(found)
        if found.meaning is _Mark.THOUGHT:
            yield from self._thought()
        elif found.meaning is _Mark.NO_THOUGHT:
            self.phase = Phase.THOUGHT
            yield from cursor.skip_all(self._rules.padding)
        elif found.meaning is _Mark.END_OF_TEXT:
            self.phase = Phase.THOUGHT
        else:
            self.phase = Phase.WRITING
            yield from cursor.skip(found.meaning.space)

    def _thought(self) -> Reading[None]:
        """A thought that never closes stays one, but for whole calls at its very end."""
        cursor, rules = self._cursor, self._rules
        self.phase = Phase.THINKING
        trimmer, inner = Trimmer(rules.padding), Cursor()

        def think(symbols: str) -> None:
            text = symbols if symbols.isascii() else symbols.translate(self._shown)
            self._sink.reasoning(trimmer.feed(text))

        def watch(symbols: str) -> None:
            if not inner.pass_on(symbols):
                inner.push(symbols)
                next(drafts)

        drafts = self._drafts(inner, think)
        found = yield from cursor.until(
            rules.end_of_thought, watch if rules.calls_in_text else think
        )
        inner.end(stopped=self._stopped and not found)
        next(drafts, None)
        if found:
            cursor.take(found)
            self.phase = Phase.THOUGHT
            yield from cursor.skip_all(rules.padding)

    def _drafts(self, cursor: Cursor, think: Emit) -> Reading[None]:
        """Holds back the calls in a thought until it is clear whether anything follows them."""
        draft = Recorder()
        reader = CallReader(
            cursor, self._tools, draft, draft.arguments, draft.feed, is_enforced=False
        )
        rules = self._rules
        while found := (yield from cursor.until(rules.start_of_draft, think, reader.accepts)):
            cursor.tapes.append([])
            while found and found.meaning and not draft.texts:
                yield from reader.read(found)
                found = yield from cursor.choose(
                    (_NOTHING_MORE, *rules.calls_in_text), reader.accepts
                )
            text = "".join(cursor.tapes.pop())
            if found and not draft.texts and all(call.is_whole for call in draft.calls):
                self._replay(draft)
                return
            think(text)
            draft.calls, draft.texts = [], []

    def _replay(self, drafted: Recorder) -> None:
        for call in drafted.calls:
            self._sink.begin_call(call.name, call.id)
            self._arguments("".join(call.arguments))
            self._sink.end_call()

    def _arguments(self, symbols: str) -> None:
        self._sink.arguments(self._rules.markers.spelled(symbols))

    def _new(self, symbols: str) -> str:
        """Leaves out the part of the prompt that looked like a call, and proved to be text."""
        skipped = 0 if self._calls.count else min(self._in_prompt, len(symbols))
        self._in_prompt -= skipped
        return symbols[skipped:]

    def _say(self, symbols: str) -> None:
        if self._in_prompt:
            symbols = self._new(symbols)
        self._answer.feed(symbols if symbols.isascii() else symbols.translate(self._shown))
