"""The contracts between the stages that a reply flows through, one token at a time.

Since engine steps are always split into tokens first, their size cannot affect the result.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol


class Phase(Enum):
    UNDECIDED = auto()
    """The model may still open a thought."""
    THINKING = auto()
    THOUGHT = auto()
    """The thought is over, and nothing has followed it yet."""
    WRITING = auto()
    """In the middle of the answer."""
    CALLING = auto()


class Start(NamedTuple):
    """Where in its turn the prompt leaves the model."""

    phase: Phase = Phase.UNDECIDED
    pending: str = ""
    """What the prompt already has of something that may be a call, with markers as symbols."""
    is_enforced: bool = False
    """A grammar holds the model from here on."""


class Stage(Protocol):
    def feed(self, text: str, token_id: int | None = None) -> None:
        """Takes a token with its text, which is empty if it is hidden, or else loose text."""

    def finish(self, stopped: bool) -> None:
        """Gives up whatever is held back. Nothing is added on the model's behalf.

        `stopped`: the model ended its turn, and was not cut off.
        """


class ThinkingStage(Stage, Protocol):
    @property
    def thinking(self) -> bool: ...


class Sink(Stage, Protocol):
    """The last stage. What is fed to it is the answer."""

    def reasoning(self, text: str) -> None: ...

    def begin_call(self, name: str, call_id: str | None = None) -> None: ...

    def arguments(self, text: str) -> None: ...

    def end_call(self) -> None:
        """The arguments are whole. A call that is cut off or broken gets no end."""


@dataclass
class RecordedCall:
    name: str
    id: str | None
    arguments: list[str] = field(default_factory=list)
    is_whole: bool = False


class Recorder:
    """A sink that keeps all that it is given."""

    def __init__(self) -> None:
        self.texts: list[str] = []
        self.thoughts: list[str] = []
        self.calls: list[RecordedCall] = []

    def feed(self, text: str, token_id: int | None = None) -> None:
        self.texts.append(text)

    def finish(self, stopped: bool) -> None: ...

    def reasoning(self, text: str) -> None:
        self.thoughts.append(text)

    def begin_call(self, name: str, call_id: str | None = None) -> None:
        self.calls.append(RecordedCall(name, call_id))

    def arguments(self, text: str) -> None:
        self.calls[-1].arguments.append(text)

    def end_call(self) -> None:
        self.calls[-1].is_whole = True


class Trimmer:
    """Drops some characters from the end of a text that arrives in pieces, and from its start."""

    def __init__(self, characters: str, start: bool = True) -> None:
        self._characters = characters
        self._at_start = start
        self._held: list[str] = []

    def feed(self, text: str) -> str:
        if self._at_start:
            text = text.lstrip(self._characters)
            self._at_start = not text
        kept = text.rstrip(self._characters)
        before = self.take_end() if kept and self._held else ""
        if len(kept) < len(text):
            self._held.append(text[len(kept) :])
        return before + kept

    def take_end(self) -> str:
        held, self._held = self._held, []
        return "".join(held)
