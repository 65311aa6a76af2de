"""The one queue in which calls wait for memory, for a thread, or for a place on the engine.

A call gets its memory and its slots together or not at all, so it holds neither while it waits.
"""

import asyncio
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter

from tokenwire_server.intake.workers import SharedCount

_LOOK_SECONDS = 0.02
_rank = attrgetter("rank")


@dataclass(eq=False, slots=True)
class Slots:
    """A fixed number of something other than memory, such as the threads of a pool."""

    size: int
    taken: SharedCount = field(default_factory=lambda: SharedCount([0], 0))


class Lack(Enum):
    SLOTS = auto()
    MEMORY = auto()


@dataclass(eq=False, slots=True)
class Waiter:
    rank: tuple[int, ...]
    """The lowest goes first. No two are equal."""
    line: Hashable
    """Within a line, nobody overtakes. A line whose first call must wait holds up no other."""
    yields_memory: bool
    """If true, it also waits for as long as any call of a lower rank lacks memory."""
    try_take: Callable[[], Lack | None]
    """Takes all that the call waits for, or says what is lacking. It raises to refuse the call."""
    turn: asyncio.Future[None]


class Queue:
    def __init__(self, has_other_workers: bool) -> None:
        self._has_other_workers = has_other_workers
        self._lines: dict[Hashable, list[Waiter]] = {}
        self._lacking_memory: list[list[Waiter]] = []
        self._next_look: asyncio.TimerHandle | None = None

    def __bool__(self) -> bool:
        return bool(self._lines)

    @property
    def waiting_for_memory(self) -> int:
        return sum(map(len, self._lacking_memory))

    def add(self, waiter: Waiter) -> None:
        insort(self._lines.setdefault(waiter.line, []), waiter, key=_rank)

    def discard(self, waiter: Waiter) -> None:
        line = self._lines.get(waiter.line, [])
        if line[(index := bisect_left(line, waiter.rank, key=_rank)) : index + 1] == [waiter]:
            del line[index]
            if not line:
                del self._lines[waiter.line]

    def advance(self) -> None:
        """Ends the wait of each call that can now go on. Call it whenever something is freed."""
        lines, lacking_memory = list(self._lines.values()), list[list[Waiter]]()
        while lines:
            line = min(lines, key=lambda line: line[0].rank)
            first = line[0]
            must_yield = first.yields_memory and lacking_memory and not first.turn.done()
            if lack := Lack.MEMORY if must_yield else _end_wait(first):
                lacking_memory += [line] * (lack is Lack.MEMORY)
            else:
                self.discard(first)
            if lack or not line:
                lines = [other for other in lines if other is not line]
        self._lacking_memory = lacking_memory
        # Nothing tells a worker that another has freed something, so it looks while calls wait.
        if self._has_other_workers and self._lines and not self._next_look:
            self._next_look = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _look(self) -> None:
        self._next_look = None
        self.advance()


def _end_wait(waiter: Waiter) -> Lack | None:
    if not waiter.turn.done():  # Otherwise its call was cancelled.
        try:
            if lack := waiter.try_take():
                return lack
            waiter.turn.set_result(None)
        except Exception as refusal:
            waiter.turn.set_exception(refusal)
    return None
