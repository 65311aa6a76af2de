"""The bounded number of choices that may be queued or generating."""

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
            "sequences", "Choices that are queued or generating.", lambda: self._admitted.own
        )
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self._admitted.own - self.started,
        )

    def fit_to(self, batch_size: int) -> None:
        """Unless the operator set the limit, lets one batch wait while the engine runs another."""
        if not self._is_fixed:
            self.max_sequences = max(_LOWEST_DEFAULT, 2 * batch_size)

    def admit(self, count: int) -> None:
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

    def release(self, count: int) -> None:
        self._admitted.own -= count
