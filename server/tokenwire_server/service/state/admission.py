"""Counts the choices that are queued or generating, and lets a bounded number on to the engine.

A call with many choices goes a batch at a time, and queues anew for each, so that it holds up no
other call for long.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Self

from tokenwire.errors import OverloadedError
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.intake.memory.queue import Slots
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.telemetry.metrics import Metrics

_FEWEST_PLACES = 1024
CHOICES_AT_ONCE = 128


class Admission:
    def __init__(
        self, max_sequences: int | None, metrics: Metrics, workers: WorkerGroup = SINGLE_WORKER
    ) -> None:
        """Without `max_sequences`, only the memory budget bounds the queue."""
        self.places = Slots(_FEWEST_PLACES, workers.shared_count(Count.PLACES))
        """A choice needs one to have its prompt made and to be given to the engine."""
        self.room = None
        """With `max_sequences`, a choice needs one of these to wait for a place."""
        if max_sequences:
            self.room = Slots(max_sequences, workers.shared_count(Count.ADMITTED))
        self._open_by_team: Counter[Hashable] = Counter()
        self.most_at_once = min(CHOICES_AT_ONCE, max_sequences or CHOICES_AT_ONCE)
        self.open = workers.shared_count(Count.SEQUENCES)
        self.submitted = workers.shared_count(Count.SUBMITTED)
        self.started = 0
        """The unfinished choices, those that the engine has, and those that have had a token."""
        metrics.gauge(
            "sequences", "Choices that are queued or generating.", lambda: self.open.local
        )
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self.open.local - self.started,
        )
        metrics.gauge(
            "unsubmitted_sequences",
            "Choices that the engine has not been given yet.",
            lambda: self.open.local - self.submitted.local,
        )

    @property
    def unsubmitted(self) -> int:
        """Of all workers."""
        return max(self.open.total - self.submitted.total, 0)

    def fit_to(self, batch_size: int) -> None:
        """Lets the engine have the next batch at hand while it runs one."""
        self.places.size = max(_FEWEST_PLACES, 2 * batch_size)

    def admit(self, count: int, memory: CallMemory) -> "Places":
        admitted = 0
        if (room := self.room) and not memory.waits_when_full:
            admitted = min(count, self.most_at_once)
            if not room.taken.try_add(admitted, room.size):
                self._check_team_may_wait(memory.team, room)
                admitted = 0
        self.note_open(memory.team, count)
        return Places(self, count, admitted, memory)

    def note_open(self, team: Hashable, change: int) -> None:
        self.open.local += change
        if self.room:
            self._open_by_team[team] += change

    def _check_team_may_wait(self, team: Hashable, room: Slots) -> None:
        """It may if another team has filled the room."""
        most = min(max(self._open_by_team.values(), default=0), room.size)
        if 2 * self._open_by_team[team] >= most:
            raise OverloadedError(
                f"the server is full: {room.taken.total} of {room.size} sequences in use",
                numbers={"limit": room.size},
                retry_after=1,
            )


class Places:
    """One call's choices. Leaving the `with` block frees their places at the latest."""

    def __init__(self, admission: Admission, count: int, admitted: int, memory: CallMemory) -> None:
        self._admission = admission
        self._memory = memory
        self._open = count
        self._admitted = admitted
        self._taken = self._submitted = self._started = 0
        self._has_taken_any = False

    async def take(self, priority: int) -> int:
        """Waits in the queue for the next batch of choices, and returns its size.

        A lower priority goes first, and then whoever came first.
        """
        admission = self._admission
        memory = self._memory.for_another_wait() if self._has_taken_any else self._memory
        count = min(self._open - self._taken, admission.most_at_once)
        if (room := admission.room) and self._admitted == self._taken:
            if self._has_taken_any:  # New calls would never leave room for a whole batch.
                count = min(count, max(room.size - room.taken.total, 1))
            await memory.take_places(room, count, priority)
            self._admitted += count
        await memory.take_places(admission.places, count, priority)
        self._taken += count
        self._has_taken_any = True
        return count

    def note_submitted(self) -> None:
        self._admission.submitted.local += self._taken - self._submitted
        self._submitted = self._taken

    def note_first_token(self) -> None:
        self._started += 1
        self._admission.started += 1

    def release_one(self) -> None:
        """For a choice that has finished."""
        self._give_back(1, min(self._admitted, 1), 1, 1, 1)

    def release(self) -> None:
        if self._open:
            self._give_back(self._open, self._admitted, self._taken, self._submitted, self._started)

    def _give_back(
        self, count: int, admitted: int, taken: int, submitted: int, started: int
    ) -> None:
        admission = self._admission
        self._open -= count
        admission.note_open(self._memory.team, -count)
        self._submitted -= submitted
        admission.submitted.local -= submitted
        self._started -= started
        admission.started -= started
        self._admitted -= admitted
        self._taken -= taken
        if admission.room:
            admission.room.taken.local -= admitted
        self._memory.give_back_places(admission.places, taken)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
