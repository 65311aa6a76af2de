"""Moves a prompt's masks and message spans to where they lie once its images are placed."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from tokenwire_server.chat.prompt import Prompt


class Shifts:
    def __init__(self, placeholder_length: int, is_text: Callable[[int], bool]) -> None:
        self._placeholder_length = placeholder_length
        self._is_text = is_text
        self._old_starts = [0]
        self._new_gaps: list[tuple[range, int]] = []

    def add(self, gap: Sequence[int], placed: Sequence[int], start: int, has_lead: bool) -> None:
        """Takes the ids between two images in order, before and after they were placed at `start`.

        `has_lead`: the image before them added text, which joins the gap's first text.
        """
        old, new = (len(list(takewhile(self._is_text, ids))) for ids in (gap, placed))
        self._new_gaps.append((range(start, start + len(placed)), new - old if has_lead else 0))
        self._old_starts.append(self._old_starts[-1] + len(gap) + self._placeholder_length)

    def apply_to(self, prompt: Prompt) -> Prompt:
        messages = list(map(self._moved, prompt.message_spans))
        for span in prompt.spans:
            message = messages[span.image.message_index] or range(span.start, span.end)
            messages[span.image.message_index] = range(
                min(message.start, span.start), max(message.stop, span.end)
            )
        sampled = list(map(self._moved, prompt.sampled))
        return replace(prompt, sampled=sampled, message_spans=messages)

    def _moved(self, positions: range) -> range:
        return range(self._position(positions.start), self._position(positions.stop))

    def _position(self, old: int) -> int:
        index = bisect_right(self._old_starts, old) - 1
        gap, growth = self._new_gaps[index]
        inside = old - self._old_starts[index]
        return min(gap.start + max(inside + growth, 0) if inside else gap.start, gap.stop)
