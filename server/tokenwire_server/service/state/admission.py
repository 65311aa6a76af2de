"""The bounded number of choices that may be queued or generating."""

from typing import Self

from tokenwire.errors import InvalidRequestError, OverloadedError
from tokenwire_server.intake.workers import SINGLE_WORKER, Count, WorkerGroup
from tokenwire_server.telemetry.metrics import Metrics

_LOWEST_DEFAULT = 1024


class Admission:
    def __init__(
        self, max_sequences: int | None, metrics: Metrics, workers: WorkerGroup = SINGLE_WORKER
    ) -> None:
        self._is_fixed = max_sequences is not None
        self.max_sequences = max_sequences or _LOWEST_DEFAULT
        self._admitted = workers.shared_count(Count.SEQUENCES)
        self.started = 0
        """How many of the admitted choices have had a token."""
        metrics.gauge(
            "sequences", "Choices that are queued or generating.", lambda: self._admitted.local
        )
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self._admitted.local - self.started,
        )

    def fit_to(self, batch_size: int) -> None:
        """Unless the operator set the limit, lets one batch wait while the engine runs another."""
        if not self._is_fixed:
            self.max_sequences = max(_LOWEST_DEFAULT, 2 * batch_size)

    def admit(self, count: int) -> "Places":
        if count > self.max_sequences:
            raise InvalidRequestError(
                f"times the prompts is {count}, and the server runs {self.max_sequences} at most",
                field="sampling.n",
                numbers={"value": count, "limit": self.max_sequences},
            )
        if not self._admitted.try_add(count, self.max_sequences):
            used = self._admitted.total
            raise OverloadedError(
                f"the server is full: {used} of {self.max_sequences} sequences in use",
                numbers={"limit": self.max_sequences},
                retry_after=1,
            )
        return Places(self, count)

    def release(self, count: int, started: int) -> None:
        self._admitted.local -= count
        self.started -= started


class Places:
    """One call's places in the queue. Leaving the `with` block frees them at the latest."""

    def __init__(self, admission: Admission, count: int) -> None:
        self._admission = admission
        self.count = count
        self._started = 0

    def note_first_token(self) -> None:
        self._started += 1
        self._admission.started += 1

    def release(self) -> None:
        self._admission.release(self.count, self._started)
        self.count = self._started = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
