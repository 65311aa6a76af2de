"""The positions of each message in a prompt, and of the ids that the model would have sampled."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.conversation import Message
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.turns.finder import Turns
from tokenwire_server.prompts.turns.sampled_ids import Kept
from tokenwire_server.prompts.turns.spelling import Spelled, Speller


def add_spans(
    prompt: Prompt,
    speller: Speller,
    messages: Sequence[Message],
    texts: Mapping[int, range],
    turns: Turns,
    kept: Mapping[int, Kept],
) -> Prompt:
    """`texts` and `turns` are offsets in the prompt as it was before the `kept` ids went in."""
    positions = _Positions(Spelled(speller, prompt.ids), kept.values(), speller)
    pieces = {index: [positions.of(text.start, text.stop)] for index, text in texts.items()}
    sampled = [place.positions for n, place in kept.items() if messages[n].is_trained_on]
    is_marked: dict[int, bool] = {}  # By a turn's start, since messages may share a turn.
    for index, group in turns.items():
        is_trained_on = messages[index].is_trained_on
        found = [positions.of(turn.start, turn.end) for turn in group]
        for turn, place in zip(group, found, strict=True):
            if is_marked.get(turn.start, is_trained_on) != is_trained_on:
                problem = "differs from that of a message with which the format joins this one"
                raise UnsupportedError(problem, field=f"messages[{index}].weight")
            is_new = turn.start not in is_marked and (turn.is_shared or index not in kept)
            sampled += [place] * (is_new and is_trained_on)
            is_marked[turn.start] = is_trained_on
        pieces[index] = [kept[index].positions] if index in kept else found
    spans, end = [], 0
    for index in range(len(messages)):  # A message that is not shown gets an empty span.
        parts = pieces.get(index) or [range(end, end)]
        spans.append(range(parts[0].start, end := parts[-1].stop))
    return replace(prompt, sampled=sampled, message_spans=spans)


class _Positions:
    """From offsets in the prompt as it was rendered, to positions in the one with kept ids."""

    def __init__(self, spliced: Spelled, kept: Collection[Kept], speller: Speller) -> None:
        self._spliced = spliced
        self._ends = [offsets.stop for offsets, _ in kept]
        growths = (
            len(speller.spell(spliced.ids[positions.start : positions.stop])) - len(offsets)
            for offsets, positions in kept
        )
        self._shifts = [0, *accumulate(growths)]

    def of(self, start: int, end: int) -> range:
        return self._spliced.positions(self._shifted(start), self._shifted(end))

    def _shifted(self, offset: int) -> int:
        return min(offset + self._shifts[bisect_right(self._ends, offset)], len(self._spliced.text))
