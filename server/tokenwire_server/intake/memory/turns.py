"""Orders the calls that wait so that their teams take turns, by start-time fair queueing.

A call's turn is a number, and the lowest goes first. A team's turns follow each other by the size
of its calls. A team that has nothing waiting begins at the turn that is being served, so it goes
before all of another team's backlog.
"""

from collections import Counter
from collections.abc import Hashable


class Turns:
    def __init__(self) -> None:
        self.now = 0
        self._next: dict[Hashable, int] = {}
        self._waiting: Counter[Hashable] = Counter()

    def take(self, team: Hashable, size: int) -> int:
        """`leave` must follow."""
        turn = max(self._next.get(team, 0), self.now)
        self._next[team] = turn + size
        self._waiting[team] += 1
        return turn

    def leave(self, team: Hashable, served: int | None) -> None:
        """`served` is the call's turn, unless it gave up."""
        if served is not None:
            self.now = max(self.now, served)
        self._waiting[team] -= 1
        if not self._waiting[team]:
            del self._waiting[team]
            if served is None:  # A backlog that was cancelled must not count against its team.
                del self._next[team]

    def has_far_fewer(self, team: Hashable) -> bool:
        """Whether it is another team that fills the queue."""
        return 2 * self._waiting[team] < max(self._waiting.values(), default=0)
