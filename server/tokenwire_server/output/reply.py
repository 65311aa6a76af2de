"""The last stage of reading a reply: collects a choice's new events, and applies stop strings."""

from collections.abc import Callable, Sequence
from enum import Enum, auto

from msgspec import Struct

from tokenwire_server.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from tokenwire_server.chat.job import Ending, Score
from tokenwire_server.formats.stages import Trimmer
from tokenwire_server.output.stops import StopMatcher


class Finish(Enum):
    STOP = auto()
    LENGTH = auto()
    TOOL_CALLS = auto()


class Delta(Struct):
    """What one engine step added to one choice."""

    index: int
    events: Sequence[Event]
    """None of them has an empty text."""
    token_ids: Sequence[int]
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    finish: Finish | None = None
    stop: str | int | None = None
    """The stop string or stop id that ended the choice, if the request gave it."""
    ending: Ending | None = None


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
        self._trimmer = Trimmer(" \n\r\t", start=False) if new_call_id else None
        self._has_text = False
        self._events: list[Event] = []
        self._call_ids: set[str] = set()
        self._is_dropping_call = False
        self.call_count = 0
        self.may_stop = True
        self.stopped_by: str | None = None

    def feed(self, text: str, token_id: int | None = None) -> None:
        if self._stops and text:
            text = self._stops.feed(text, self.may_stop)
            self.stopped_by = self._stops.matched
        self._emit_text(text)

    def finish(self, stopped: bool) -> None:
        if self._stops:
            self._emit_text(self._stops.flush())
        if self._trimmer and not self.call_count and (rest := self._trimmer.take_end()):
            self._events.append(Text(rest))

    def add_stop(self, stop: str) -> None:
        """Ends the text with a stop string whose token no stage has read."""
        self._events.append(Text(stop))

    def reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        assert self._new_call_id
        assert self._trimmer
        self._is_dropping_call = bool(
            self.stopped_by or (self.call_count and not self._several_calls)
        )
        if self._is_dropping_call:
            return
        if self._stops:
            self._emit_text(self._stops.flush())
        self._trimmer = Trimmer(" \n\r\t", start=not self._has_text)
        if not call_id or call_id in self._call_ids:  # A result must be able to name its call.
            call_id = self._new_call_id()
        self._call_ids.add(call_id)
        self._events.append(CallStart(self.call_count, call_id, name))
        self.call_count += 1

    def arguments(self, text: str) -> None:
        if text and self.call_count and not self._is_dropping_call:
            self._events.append(Arguments(self.call_count - 1, text))

    def end_call(self) -> None:
        if self.call_count and not self._is_dropping_call:
            self._events.append(CallEnd(self.call_count - 1))

    def take_events(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def _emit_text(self, text: str) -> None:
        if self._trimmer:
            text = self._trimmer.feed(text)
            self._has_text = self._has_text or bool(text)
        if text:
            self._events.append(Text(text))
