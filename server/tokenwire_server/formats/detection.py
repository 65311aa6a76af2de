"""Finds out how a model writes a turn, from what its own template writes."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from tokenwire_server.chat.probes import PROBE_TOOL, SampleRenderer, probe_question
from tokenwire_server.formats.deriving.arguments import Body, derive_body
from tokenwire_server.formats.deriving.check import misread_turn
from tokenwire_server.formats.deriving.instructions import described_calls
from tokenwire_server.formats.deriving.samples import (
    ONE,
    TEXT,
    THOUGHT,
    Samples,
    UnderivableError,
    turn,
)
from tokenwire_server.formats.deriving.turn import TurnDeriver, empty_thought, stripped_thought
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.registry import DERIVED, THINKING_FORMATS, TOOL_FORMATS, UNDERIVABLE
from tokenwire_server.formats.syntax import Syntax
from tokenwire_server.tokenizers.base import Tokenizer

_FROM_TEMPLATE = "derived from the chat template"


@dataclass
class Finding:
    """One half of a format: that of thoughts and texts, or that of calls."""

    name: str = "none"
    syntax: Syntax = field(default_factory=Syntax)
    reason: str = ""


def detect(
    write: SampleRenderer[str], source: str, tokenizer: Tokenizer, end_ids: Collection[int]
) -> tuple[Finding, Finding]:
    """The findings for thinking and for calls. `source` is the template's text."""
    samples = Samples(write, tokenizer, end_ids, effort=None)
    if not _shows_thoughts(samples):
        thinking = Samples(write, tokenizer, end_ids, effort="high")
        samples = thinking if _shows_thoughts(thinking) else samples
    thought, calls = _Detector(samples, source, tokenizer).detect()
    if not calls.syntax.calls and not samples.written(turn("", ONE)):
        calls = _described(write, tokenizer) or calls
    return thought, calls


def _described(write: SampleRenderer[str], tokenizer: Tokenizer) -> Finding | None:
    if not (syntax := described_calls(write(probe_question()), PROBE_TOOL.name)):
        return None
    names = (name for name, make in TOOL_FORMATS.items() if make(tokenizer) == syntax)
    return Finding(next(names, DERIVED), syntax, "the chat template describes these calls")


def _shows_thoughts(samples: Samples) -> bool:
    turns = (turn(TEXT, thought=THOUGHT), turn("", ONE, thought=THOUGHT))
    return any(map(samples.written, turns))


class _Detector:
    def __init__(self, samples: Samples, source: str, tokenizer: Tokenizer) -> None:
        self._samples = samples
        self._source = source
        self._tokenizer = tokenizer

    def detect(self) -> tuple[Finding, Finding]:
        known = self._known_calls()
        if known.syntax.thought:
            return known, known
        assumed = self._assumed_thought()
        try:
            syntax, no_calls = self._derive(derive_body(self._samples), assumed), ""
        except UnderivableError as error:
            syntax, no_calls = None, str(error)
        thinking = self._thinking(syntax, assumed)
        if known.name in UNDERIVABLE or (known.syntax.calls and not syntax):
            return thinking, known
        if not syntax:
            return thinking, Finding(reason=no_calls)
        # A named format adds the variants that its models write, and its name, which is shorter.
        variants = [replace(form, in_grammar=bool(n)) for n, form in enumerate(known.syntax.calls)]
        syntax = replace(syntax, calls=(*syntax.calls, *variants))
        name = known.name if variants else DERIVED
        return thinking, Finding(name, syntax, _FROM_TEMPLATE)

    def _known_calls(self) -> Finding:
        if not (written := self._samples.written(turn("", ONE))):
            return Finding()
        for name, make in TOOL_FORMATS.items():
            syntax = make(self._tokenizer)
            units = self._samples.markers.units
            # Building a format takes time, so first look for the way that its calls begin.
            starts = [units(calls.opener + calls.head)[:1] for calls in syntax.calls]
            if any("".join(start) in written for start in starts):
                format = Format(syntax, self._tokenizer)
                if not misread_turn(format, self._samples, calls_only=not syntax.thought):
                    return Finding(
                        name, syntax, "it reads back the calls that the model's format writes"
                    )
        return Finding()

    def _derive(self, body: Body | None, assumed: Finding) -> Syntax:
        syntax = TurnDeriver(self._samples, body, assumed.syntax).derive()
        is_checked = syntax.thought or syntax.calls
        if is_checked and (misread := misread_turn(Format(syntax, self._tokenizer), self._samples)):
            raise UnderivableError(f"the syntax that the chat template suggests misreads {misread}")
        return syntax

    def _assumed_thought(self) -> Finding:
        """The signs of thinking in a template that writes no thought."""
        if block := empty_thought(self._samples):
            syntax = Syntax(thought=block, padding="\n")
            return _named(syntax, "the chat template turns thinking off with an empty block")
        if block := stripped_thought(self._samples, self._source):
            syntax = Syntax(thought=block, padding="\n")
            return _named(syntax, "the chat template removes such blocks from history")
        named = [(fmt, fmt.thought) for fmt in THINKING_FORMATS.values() if not fmt.wraps_sections]
        for syntax, block in named:
            if block and any(marker in self._source for marker in block):
                return _named(syntax, "the chat template mentions these markers")
        for syntax, block in named:
            if block and self._tokenizer.token_id(block.closer) is not None:
                guess = replace(syntax, thought_is_guessed=True)
                return _named(guess, "the vocabulary has these markers")
        return Finding(reason="the chat template neither writes thoughts nor removes them")

    def _thinking(self, syntax: Syntax | None, assumed: Finding) -> Finding:
        try:
            syntax = syntax or self._derive(None, assumed)
        except UnderivableError as error:
            return assumed if assumed.syntax.thought else Finding(reason=str(error))
        if syntax.thought and _shows_thoughts(self._samples):
            return _named(syntax, _FROM_TEMPLATE)
        return replace(assumed, syntax=syntax)


def _named(syntax: Syntax, reason: str) -> Finding:
    for name, known in THINKING_FORMATS.items():
        if known.thought == tuple(map(str.strip, syntax.thought or ())):
            padding = "".join(sorted({*syntax.padding, *known.padding}))
            return Finding(name, replace(syntax, padding=padding), reason)
    return Finding(DERIVED, syntax, reason)
