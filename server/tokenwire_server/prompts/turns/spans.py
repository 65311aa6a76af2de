"""The positions of each message in a prompt, and of the ids that the model would have sampled."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import accumulate

from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.turns.finder import Turns
from tokenwire_server.prompts.turns.sampled_ids import Kept
from tokenwire_server.prompts.turns.spelling import Spelled, Speller


def add_spans(
    prompt: Prompt,
    speller: Speller,
    message_count: int,
    texts: Mapping[int, range],
    turns: Turns,
    kept: Mapping[int, Kept],
) -> Prompt:
    """`texts` and `turns` are offsets in the prompt as it was before the `kept` ids went in."""
    positions = _Positions(Spelled(speller, prompt.ids), kept.values(), speller)
    pieces = {index: [positions.of(text.start, text.stop)] for index, text in texts.items()}
    sampled, previous = [place.positions for place in kept.values()], None
    for index, group in turns.items():
        if group is not previous:  # Messages that the template merged share one list.
            found, previous = [positions.of(turn.start, turn.end) for turn in group], group
            sampled += [] if index in kept and not group[0].is_shared else found
        pieces[index] = [kept[index].positions] if index in kept else found
    spans, end = [], 0
    for index in range(message_count):  # A message that is not shown gets an empty span.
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
