"""The last stage: collects what is new in a choice, and applies its stop strings."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from msgspec import Struct

from tokenwire_server.chat.job import Score
from tokenwire_server.output.stages import Trimmer
from tokenwire_server.output.stops import StopMatcher


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()
    TOOL_CALLS = auto()


@dataclass(slots=True)
class CallDelta:
    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


class Delta(Struct):
    """What one engine step added to one choice."""

    index: int
    text: str
    token_ids: Sequence[int]
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    finish: Finish | None = None
    stop: str | int | None = None
    """The request's own stop string or stop id that ended the choice."""


class Reply:
    def __init__(
        self,
        stops: StopMatcher | None,
        new_call_id: Callable[[], str] | None = None,
        several_calls: bool = True,
    ) -> None:
        """`new_call_id` is given if the reply may have tool calls."""
        self._stops = stops
        self._new_call_id = new_call_id
        self._several_calls = several_calls
        # Templates put line breaks around calls. They are layout, not part of the answer.
        self._layout = Trimmer(" \n\r\t", start=False) if new_call_id else None
        self._answered = False
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[tuple[CallDelta, list[str]]] = []
        self._dropping = False
        self.call_count = 0
        self.may_stop = True
        self.stopped_by: str | None = None

    def feed(self, text: str, token_id: int | None = None) -> None:
        if self._stops and text:
            text = self._stops.feed(text, self.may_stop)
            self.stopped_by = self._stops.matched
        self._show(text)

    def finish(self) -> None:
        if self._stops:
            self._show(self._stops.flush())
        if self._layout and not self.call_count:
            self._text.append(self._layout.take_end())

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        assert self._new_call_id
        assert self._layout
        self._dropping = bool(self.stopped_by or (self.call_count and not self._several_calls))
        if self._dropping:
            return
        if self._stops:
            self._show(self._stops.flush())
        self._layout = Trimmer(" \n\r\t", start=not self._answered)
        self._calls.append((CallDelta(self.call_count, call_id or self._new_call_id(), name), []))
        self.call_count += 1

    def arguments(self, text: str) -> None:
        if text and self.call_count and not self._dropping:
            if not self._calls:
                self._calls.append((CallDelta(self.call_count - 1), []))
            self._calls[-1][1].append(text)

    def take(self, index: int, token_ids: Sequence[int]) -> Delta:
        delta = Delta(index, "".join(self._text), token_ids)
        self._text.clear()
        if self._reasoning:
            delta.reasoning = "".join(self._reasoning)
            self._reasoning.clear()
        if self._calls:
            for call, arguments in self._calls:
                call.arguments = "".join(arguments)
            delta.calls = [call for call, _ in self._calls]
            self._calls.clear()
        return delta

    def _show(self, text: str) -> None:
        if self._layout:
            text = self._layout.feed(text)
            self._answered = self._answered or bool(text)
        self._text.append(text)
