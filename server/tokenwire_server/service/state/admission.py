"""Counts the choices that are queued or generating, and lets a bounded number on to the engine."""

from typing import Self

from tokenwire.errors import InvalidRequestError, OverloadedError
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.intake.memory.queue import Slots
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.telemetry.metrics import Metrics

_FEWEST_PLACES = 1024


class Admission:
    def __init__(
        self, max_sequences: int | None, metrics: Metrics, workers: WorkerGroup = SINGLE_WORKER
    ) -> None:
        """Without `max_sequences`, only the memory budget bounds the queue."""
        self.max_sequences = max_sequences
        self.places = Slots(_FEWEST_PLACES, workers.shared_count(Count.PLACES))
        """A choice needs one to have its prompt made and to be given to the engine."""
        self.admitted = workers.shared_count(Count.SEQUENCES)
        self.submitted = self.started = 0
        """How many of the admitted choices the engine has, and how many have had a token."""
        metrics.gauge(
            "sequences", "Choices that are queued or generating.", lambda: self.admitted.local
        )
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self.admitted.local - self.started,
        )
        metrics.gauge(
            "unsubmitted_sequences",
            "Choices that the engine has not been given yet.",
            lambda: self.admitted.local - self.submitted,
        )

    def fit_to(self, batch_size: int) -> None:
        """Lets the engine have the next batch at hand while it runs one."""
        self.places.size = max(_FEWEST_PLACES, 2 * batch_size)

    def admit(self, count: int, memory: CallMemory) -> "Places":
        if not (limit := self.max_sequences):
            self.admitted.local += count
        elif count > limit:
            raise InvalidRequestError(
                f"times the prompts is {count}, and the server runs {limit} at most",
                field="sampling.n",
                numbers={"value": count, "limit": limit},
            )
        elif not self.admitted.try_add(count, limit):
            raise OverloadedError(
                f"the server is full: {self.admitted.total} of {limit} sequences in use",
                numbers={"limit": limit},
                retry_after=1,
            )
        return Places(self, count, memory)


class Places:
    """One admitted call's choices. Leaving the `with` block frees their places at the latest."""

    def __init__(self, admission: Admission, count: int, memory: CallMemory) -> None:
        self._admission = admission
        self._memory = memory
        self.count = count
        self._taken = self._submitted = self._started = 0

    async def take(self, priority: int) -> None:
        """Waits in the queue. A lower priority goes first, and then whoever came first."""
        await self._memory.take_places(self._admission.places, self.count, priority)
        self._taken = self.count

    def note_submitted(self) -> None:
        self._admission.submitted += self.count - self._submitted
        self._submitted = self.count

    def note_first_token(self) -> None:
        self._started += 1
        self._admission.started += 1

    def release(self) -> None:
        admission = self._admission
        admission.admitted.local -= self.count
        admission.submitted -= self._submitted
        admission.started -= self._started
        if self._taken:
            self._memory.give_back_places(admission.places, self._taken)
        self.count = self._taken = self._submitted = self._started = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
