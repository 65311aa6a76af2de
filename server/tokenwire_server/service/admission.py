"""The bounded number of choices that may be queued or generating."""

from tokenwire.errors import InvalidRequestError, OverloadedError
from tokenwire_server.telemetry.metrics import Metrics


class Admission:
    def __init__(self, max_sequences: int, metrics: Metrics) -> None:
        self._max_sequences = max_sequences
        self._admitted = 0
        self.started = 0
        """How many of the admitted choices have had a token."""
        metrics.gauge("sequences", "Choices that are queued or generating.", lambda: self._admitted)
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self._admitted - self.started,
        )

    def admit(self, count: int) -> None:
        if count > self._max_sequences:
            raise InvalidRequestError(
                f"times the prompts is {count}, and the server runs {self._max_sequences} at most",
                field="sampling.n",
                numbers={"value": count, "limit": self._max_sequences},
            )
        if self._admitted + count > self._max_sequences:
            raise OverloadedError(
                f"the server is full: {self._admitted} of {self._max_sequences} sequences in use",
                numbers={"limit": self._max_sequences},
                retry_after=1,
            )
        self._admitted += count

    def release(self, count: int) -> None:
        self._admitted -= count
