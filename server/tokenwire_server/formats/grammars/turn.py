"""The grammar of a turn: a thought if the model may have one, then an answer or calls."""

from collections.abc import Iterator, Sequence

from tokenwire_server.chat.conversation import Function
from tokenwire_server.formats.grammars.builder import Grammar
from tokenwire_server.formats.grammars.calls import CallGrammar
from tokenwire_server.formats.reading.patterns import leading_space
from tokenwire_server.formats.stages import Phase
from tokenwire_server.formats.syntax import HOLES, Calls, Delimiters, Record, Syntax

_NO_BLOCK = Delimiters("", "")


class TurnGrammar:
    def __init__(self, grammar: Grammar, syntax: Syntax, phase: Phase) -> None:
        self._grammar = grammar
        self._syntax = syntax
        self._phase = phase

    def thought(self) -> str:
        """What may come before any of the expressions below."""
        grammar, block = self._grammar, self._syntax.thought
        if not block or self._phase not in (Phase.UNDECIDED, Phase.THINKING):
            return ""
        rest = f"{grammar.text_through(block.closer.strip())} {self._padding()}"
        if self._phase is Phase.THINKING:
            return rest
        options = [f"{self._markup(block.opener.rstrip())} {rest}"]
        if self._syntax.lone_closer and not self._syntax.wraps_sections:
            options.append(f"{self._markup(block.closer)} {self._padding()}")
        return f"({' | '.join(options)})?"

    def answer(self, content: str) -> str:
        block = self._syntax.answer or _NO_BLOCK
        return f"{self._opened(block)} {content} ({self._grammar.pattern(block.closer)})?"

    def calls(self, tools: Sequence[Function], several: bool) -> str:
        runs = self._grammar.one_of(writer.run(several) for _, writer in self._call_grammars(tools))
        return f"{self._before_calls()} {runs}"

    def text_or_calls(self, tools: Sequence[Function], several: bool) -> str:
        """Any answer, in which all that the reader would take for a call is a valid one."""
        grammar, syntax = self._grammar, self._syntax
        banned, conditions = list(self._banned_in_text()), self._conditions_on_text()
        answer, preamble = syntax.answer or _NO_BLOCK, syntax.preamble or _NO_BLOCK
        texts = [grammar.free_text([*banned, *filter(None, [answer.closer.strip()])], conditions)]
        if answer.closer:
            texts.append(grammar.text_through(answer.closer, banned, conditions))
        options = [f"{self._opened(answer)} {grammar.one_of(texts)}"]
        for calls, writer in self._call_grammars(tools):
            trigger = self._trigger(calls) if calls.inside_text else ""
            leads = [f"{self._before_calls()} {writer.run(several)}"]
            if preamble.closer or trigger:
                end = preamble.closer or trigger
                # A text ends at the first of its closers that is complete.
                first = answer.closer if answer.closer and end.startswith(answer.closer) else end
                text = grammar.text_through(first, banned, conditions)
                text += f" {grammar.pattern(end.removeprefix(first))}"
                run = writer.run(several, written="" if preamble.closer else trigger)
                leads.append(f"{self._opened(preamble)} {text} {run}")
                if not preamble.opener:  # Then that text also swallows the answer's opener.
                    options += texts
            after = grammar.free_text(banned) if calls.text_follows else ""
            if after and trigger and several:  # Free text would swallow the start of another call.
                between = grammar.text_through(trigger, banned)
                after = f"({between} {writer.run(True, trigger)})* {after}"
            options.append(f"{grammar.one_of(leads)} {after}")
        return grammar.one_of(options)

    def _before_calls(self) -> str:
        """The end of a text that the prompt has begun, or an empty one, as templates write."""
        grammar, preamble = self._grammar, self._syntax.preamble
        if not preamble:
            return self._padding() if self._phase is Phase.THOUGHT else ""
        if self._phase is Phase.WRITING:
            return grammar.pattern(preamble.closer)
        return f"({self._markup(preamble.opener + preamble.closer)})?" if preamble.opener else ""

    def _padding(self) -> str:
        return " ".join(self._grammar.optional_space(space * 2) for space in self._syntax.padding)

    def _call_grammars(self, tools: Sequence[Function]) -> Iterator[tuple[Calls, CallGrammar]]:
        for calls in self._syntax.calls:
            if calls.in_grammar:
                yield calls, CallGrammar(self._grammar, calls, tools, self._syntax.short_ids)

    def _opened(self, block: Delimiters) -> str:
        return "" if self._phase is Phase.WRITING else self._markup(block.opener)

    def _markup(self, pattern: str) -> str:
        space = self._grammar.optional_space(leading_space(pattern))
        return f"{space} {self._grammar.pattern(pattern.lstrip())}"

    def _trigger(self, calls: Calls) -> str:
        """The token, tag or word that announces the calls, if one does."""
        markers, start = self._grammar.markers, calls.opener + calls.head
        return markers.units(start)[0] if markers.announces(start) else ""

    def _banned_in_text(self) -> Iterator[str]:
        return filter(None, (self._trigger(run) for run in self._syntax.calls if run.inside_text))

    def _conditions_on_text(self) -> list[str]:
        """Where nothing announces a call, an answer may not begin as one does."""
        firsts = ""
        for calls in self._syntax.calls:
            start = (calls.opener + calls.head).lstrip()
            if not self._trigger(calls) and not start.startswith(HOLES):
                firsts += "[{" if isinstance(calls.body, Record) else start[:1]
        if not firsts or self._syntax.wraps_sections or self._phase is Phase.WRITING:
            return []
        barred = "".join(f"\\x{{{ord(character):x}}}" for character in firsts)
        return [rf"\s*([^\s{barred}](?s:.)*)?"]
