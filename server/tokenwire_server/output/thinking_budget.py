"""Ends a thought that has used up its budget.

The choice takes the closer's ids in place of what the engine sampled, and a second job goes on from
there. So it works alike on every engine and with every syntax, and the prefix cache pays for it.
"""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tokenwire_server.chat.job import Job
from tokenwire_server.formats.format import Format
from tokenwire_server.formats.stages import Phase, Start
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.mid_text import ids_in_mid_text

_LONGEST_CHARACTER = 4  # Bytes, and so tokens.


@dataclass(frozen=True)
class ThoughtEnding:
    """How one request's thoughts are ended."""

    limit: int
    marker_ids: frozenset[int]
    opener: Sequence[int]
    """Empty if the prompt leaves the model no choice about thinking."""
    closer: Sequence[int]
    layout: Sequence[int]
    """The line breaks that the template writes after the closer."""
    answer_opener: Sequence[int]
    """For a syntax in which a model that is left to choose could think again."""
    may_call: bool
    barred_ids: frozenset[int]
    """These could only open or close another thought."""
    grammar: str | None
    """Of what follows the thought."""

    @classmethod
    def of(
        cls,
        format: Format,
        tokenizer: Tokenizer,
        start: Start,
        limit: int,
        may_call: bool,
        grammar: str | None,
    ) -> "ThoughtEnding":
        syntax, markers = format.syntax, format.markers
        marker_ids = frozenset(markers.ids.values())
        assert syntax.thought

        def encode_text(text: str) -> list[int]:
            return tokenizer.encode_segments([text], marker_ids)

        def encode(pattern: str) -> list[int]:
            ids: list[int] = []
            for n, part in enumerate(markers.split(pattern)):
                if n % 2:
                    ids.append(markers.ids[part])
                elif part:
                    exact = ids_in_mid_text(part.encode(), encode_text, tokenizer.pieces)
                    ids += exact or encode_text(part)
            return ids

        def own_token(pattern: str) -> list[int]:
            """The token that the pattern begins with, if only a thought has it."""
            first = markers.units(pattern)[0]
            is_shared = any(first in other for other in replace(syntax, thought=None).patterns())
            return [markers.ids[first]] if first in markers.ids and not is_shared else []

        opener, closer = syntax.thought
        if barred := own_token(opener):  # Otherwise a second thought may need its closer.
            barred += own_token(closer)
        return cls(
            limit,
            marker_ids,
            encode(opener if start.phase is Phase.UNDECIDED else ""),
            encode(closer.strip()),
            encode(closer[len(closer.rstrip()) :] or syntax.padding * 2),
            encode(syntax.answer.opener if syntax.answer and not grammar else ""),
            may_call,
            frozenset(barred),
            grammar,
        )


class ThinkingBudget:
    """Follows one choice. It sees each id before the choice takes it.

    A marker that is no token can be split in many ways, so markers are looked for in the bytes.
    """

    def __init__(self, ending: ThoughtEnding, job: Job, tokenizer: Tokenizer) -> None:
        self.limit = ending.limit
        self._ending = ending
        self._job = job
        self._pieces = tokenizer.pieces
        self._opener = self._spelled(ending.opener).strip()
        self._closer = self._spelled(ending.closer).strip()
        self._ids: list[int] = []
        self._tail = b""
        self._is_closed = False  # A reader may need another token before it knows that.
        self._has_cut = False

    def in_place_of(self, token_id: int, is_thinking: bool) -> list[int]:
        """The ids that end the thought, if this one would pass the budget. Usually none."""
        self._is_closed = self._is_closed and is_thinking
        piece, room = self._spelled([token_id]), self.limit - len(self._ids)
        if (
            room < _LONGEST_CHARACTER
            and not self._is_closed
            and (is_thinking or self._has_just_opened())
            and (room <= 0 or self._begins_character(token_id))
            and not self._continues_closer(piece)
        ):
            return self._cut()
        self._ids.append(token_id)
        self._tail = (self._tail + piece)[-len(piece) - len(self._closer) + 1 :]
        self._is_closed |= self._closer in self._tail
        return []

    def next_job(self) -> Job:
        """Goes on from all the ids so far."""
        job, done = self._job, len(self._ids)
        sampling = replace(
            job.sampling,
            max_tokens=job.sampling.max_tokens - done,
            min_tokens=max(job.sampling.min_tokens - done, 0),
            suppressed_ids=job.sampling.suppressed_ids | self._ending.barred_ids,
            prompt_logprobs=None,
            grammar=self._ending.grammar,
        )
        prompt = replace(job.prompt, ids=[*job.prompt.ids, *self._ids])
        return replace(job, prompt=prompt, sampling=sampling, kv_transfer=None)

    def _cut(self) -> list[int]:
        ending, closer = self._ending, list(self._ending.closer)
        written = next((n for n in range(1, len(closer)) if self._ids[-n:] == closer[:n]), 0)
        forced = [*closer[written:], *ending.layout]
        if self._has_cut or not ending.may_call:
            forced += ending.answer_opener
        self._is_closed = self._has_cut = True
        self._ids += forced
        self._tail = b""
        return forced

    def _spelled(self, ids: Sequence[int]) -> bytes:
        """No text has the byte that is put before a marker token, so none can pass for one."""
        markers = self._ending.marker_ids
        return b"".join(b"\xff" * (i in markers) + self._pieces[i] for i in ids)

    def _has_just_opened(self) -> bool:
        """A reader may learn only from the next token that the turn begins with a thought."""
        is_short = 0 < len(self._ids) <= len(self._opener)
        return is_short and self._spelled(self._ids).strip() == self._opener

    def _continues_closer(self, piece: bytes) -> bool:
        closer = self._closer
        rests = (closer[n:] for n in range(1, len(closer)) if self._tail.endswith(closer[:n]))
        return bool(piece) and any(piece[: len(rest)] == rest[: len(piece)] for rest in rests)

    def _begins_character(self, token_id: int) -> bool:
        """Whether it ends with a character's first bytes, for whose rest there may be no room."""
        piece = self._pieces[token_id]
        return codecs.utf_8_decode(piece, "ignore", False)[1] < len(piece)
