"""Learns the markup around a turn's thought, text and calls, from the gaps between them."""

import re
from dataclasses import replace
from itertools import permutations

from tokenwire_server.chat.conversation import Message
from tokenwire_server.formats.deriving.arguments import BODY, Body
from tokenwire_server.formats.deriving.samples import (
    NAMESPACE,
    ONE,
    TEXT,
    THOUGHT,
    Samples,
    UnderivableError,
    turn,
)
from tokenwire_server.formats.syntax import NAME, NUMBER, Calls, Delimiters, Record, Syntax

_SPLIT_AT = re.compile(r"""split\(\s*(['"])([^'"\\]{3,40})\1""")


class TurnDeriver:
    def __init__(self, samples: Samples, body: Body | None, known: Syntax) -> None:
        """Without a `body`, nothing is learnt about calls.

        `known` has the thought to assume if the template writes none.
        """
        self._samples = samples
        self._body = body
        derived = self._derive_thought()
        self._thought, self._padding = derived or (known.thought, known.padding)
        self._is_guessed = known.thought_is_guessed and not derived

    def derive(self) -> Syntax:
        syntax = Syntax(
            thought=self._thought, padding=self._padding, thought_is_guessed=self._is_guessed
        )
        if not self._thought and not self._body:
            return syntax
        opener, closer = self._gaps(turn(TEXT), TEXT) or ("", "")
        syntax = replace(syntax, lone_closer=self._is_lone_closer(opener))
        opener = "" if self._is_in_thought(opener) else self._after_thought(opener)
        if opener.strip() or closer.strip():
            syntax = replace(
                syntax,
                answer=Delimiters(
                    opener if opener.strip() else "", closer if closer.strip() else ""
                ),
            )
        return self._with_calls(syntax, self._body) if self._body else syntax

    def _gaps(self, message: Message, *parts: str) -> list[str] | None:
        """What stands around the parts, if the template writes each once, and in this order."""
        if (text := self._samples.written(message)) is None or (message.calls and not self._body):
            return None
        text = self._body.hidden_in(self._samples, text) if self._body and message.calls else text
        pieces = re.split(f"({THOUGHT}|{TEXT}|{BODY})", text)
        return pieces[::2] if pieces[1::2] == list(parts) else None

    def _derive_thought(self) -> tuple[Delimiters, str] | None:
        pairs = [
            (self._gaps(turn(TEXT, thought=THOUGHT), THOUGHT, TEXT), self._gaps(turn(TEXT), TEXT)),
            (
                self._gaps(turn("", ONE, thought=THOUGHT), THOUGHT, BODY),
                self._gaps(turn("", ONE), BODY),
            ),
        ]
        seen = [(gaps[0], gaps[1], plain[0] if plain else "") for gaps, plain in pairs if gaps]
        if not seen:
            return None
        opener, gap, unthinking = seen[0]
        if not opener.strip():
            opener = self._opener_in_header() + opener
        # The closer is what the gap has beyond the start of the same turn without a thought.
        closer = gap.rstrip().removesuffix(unthinking.strip())
        if not closer.strip() or not gap.rstrip().endswith(unthinking.strip()):
            closer = self._closer_of_empty_thought(opener, [between for _, between, _ in seen])
        if not closer.strip() or not opener.strip():
            raise UnderivableError("the chat template puts no markers around a thought")
        before, _, after = gap.partition(closer.strip())
        spaces = opener[len(opener.rstrip()) :] + before + (after if not after.strip() else "")
        return Delimiters(opener.rstrip(), closer.strip()), "".join(sorted(set(spaces)))

    def _closer_of_empty_thought(self, opener: str, gaps: list[str]) -> str:
        """Where every turn has a thought, the closer is what all have after it, or one marker."""
        samples, gap = self._samples, gaps[0].strip()
        first = "".join(samples.markers.atoms(gap)[:1])
        answer = samples.written(turn(TEXT)) or ""
        if samples.markers.is_marker(first) and max(gap.count(first), answer.count(first)) == 1:
            return first
        if (after_opener := answer.strip().removeprefix(opener.strip()).strip()).startswith(first):
            gaps = [*gaps, after_opener]
        return samples.shared_start(*map(str.strip, gaps))

    def _opener_in_header(self) -> str:
        """The prompt opens the thought, with what a prompt without thinking lacks, or a tag."""
        samples, header = self._samples, self._samples.header
        shared = samples.shared_start(header, samples.prompt_without_thinking)
        if shared.strip() and (rest := header.removeprefix(shared)).strip():
            return rest
        line = header.rstrip().rpartition("\n")[2]
        tags = list(filter(samples.markers.is_marker, samples.markers.atoms(line)))
        return header[header.rindex(tags[-1] if tags else line) :]

    def _after_thought(self, gap: str) -> str:
        """Takes an empty thought off the start of a turn."""
        block = self._thought
        if not block:
            return gap
        before, closer, after = gap.partition(block.closer)
        if not closer or before.strip() not in ("", block.opener.strip()):
            return gap
        return after.lstrip(self._padding)

    def _with_calls(self, syntax: Syntax, body: Body) -> Syntax:
        samples = self._samples
        if not (one := self._gaps(turn("", ONE), BODY)):
            raise UnderivableError("the chat template writes a call's arguments more than once")
        start, end = self._after_thought(one[0]), one[1]
        text_first = self._gaps(turn(TEXT, ONE), TEXT, BODY)
        if text_first and self._is_in_thought(text_first[0]):
            text_first = None  # It writes such a text as the thought, which the model never does.
        to_calls = start
        if text_first and (shared := samples.shared_end(start, text_first[1])).strip():
            to_calls = start if shared.strip() == start.strip() else shared
        if syntax.wraps_sections and self._thought:
            # The template may write an empty text before the calls, where the model writes none.
            to_calls = to_calls.removeprefix(self._thought.closer)
        if NAME not in to_calls and not isinstance(body.spelling, Record):
            raise UnderivableError("the chat template does not name a tool before its arguments")
        calls = Calls(
            head=to_calls,
            body=body.spelling,
            tail=end.rstrip(),
            notation=body.notation,
            inside_text=samples.markers.announces(to_calls) and not syntax.wraps_sections,
            text_follows=bool(self._gaps(turn(TEXT, ONE), BODY, TEXT)),
        )
        if two := self._gaps(turn("", ONE, ONE), BODY, BODY):
            calls = self._with_separator(calls, end, two[1])
        if (in_id := f"{NAMESPACE}{NAME}:{NUMBER}") in calls.head:  # Models drop the namespace.
            short = calls.head.replace(in_id, in_id.removeprefix(NAMESPACE))
            calls = replace(calls, other_heads=(short,))
        if text_first:
            opener = self._after_thought(text_first[0])
            closer = text_first[1].removesuffix(to_calls.lstrip()).rstrip()
            calls = replace(calls, inside_text=not closer)
            if opener.strip() or closer:
                syntax = replace(
                    syntax, preamble=Delimiters(opener if opener.strip() else "", closer)
                )
        return replace(syntax, calls=(calls,), short_ids=samples.needs_short_ids())

    def _is_lone_closer(self, start: str) -> bool:
        if not (block := self._thought):
            return False
        is_opened = self._samples.header.rstrip().endswith(block.opener.strip())
        return start.lstrip().startswith(block.closer) and not is_opened

    def _is_in_thought(self, opener: str) -> bool:
        block = self._thought
        return bool(block and block.opener.strip() in opener and block.closer not in opener)

    def _with_separator(self, calls: Calls, end: str, between: str) -> Calls:
        """What two calls have between them is one's tail, a separator, and the other's head."""
        tail = self._samples.without_next_lead(self._samples.shared_start(end, between)).rstrip()
        head = self._samples.shared_end(calls.head, between.removeprefix(tail)).lstrip()
        return replace(
            calls,
            opener=calls.head.removesuffix(head),
            head=head,
            tail=tail,
            separator=between.removeprefix(tail).removesuffix(head),
            closer=end.removeprefix(tail),
        )


def empty_thought(samples: Samples) -> Delimiters | None:
    """The markers of the empty thought with which a prompt turns thinking off, if it has one."""
    off, markers = samples.prompt_without_thinking, samples.markers
    added = off.removeprefix(samples.shared_start(off, samples.prompt_with_thinking)).strip()
    atoms = markers.atoms(added)
    if samples.prompt_with_thinking.strip() != off.strip().removesuffix(added).strip():
        return None
    if list(filter(markers.is_marker, atoms)) != [*atoms[:1], *atoms[-1:]] or not atoms:
        return None
    return Delimiters(added.removesuffix(atoms[-1]).rstrip(), atoms[-1])


def stripped_thought(samples: Samples, source: str) -> Delimiters | None:
    """For a template that writes no thoughts, the markers by which it cuts them from history."""
    markers = list(dict.fromkeys(found[2] for found in _SPLIT_AT.finditer(source)))[:6]
    # A template may look for the closer alone. Its prompt may then show the opener.
    guesses = [(samples.opened.strip() or marker.replace("/", "", 1), marker) for marker in markers]
    for opener, closer in [*permutations(markers, 2), *guesses]:
        text = samples.written_as_history(f"{opener}{THOUGHT}{closer}{TEXT}")
        if closer not in opener and TEXT in text and THOUGHT not in text and closer not in text:
            return Delimiters(opener, closer)
    return None
