"""The contract of an engine."""

from collections.abc import Callable
from typing import Protocol

from tokenwire_server.chat.job import Job, Step

# Bounds the size of a message, and the time that it takes to make, after a reader's long pause.
_MAX_MERGED_TOKENS = 256


Report = Step | Exception | None
"""What an engine has to say of a job. None follows its last step; an error ends it early."""
Abort = Callable[[], None]
"""Ends a job. It never blocks or fails, and does nothing once the job has ended."""


class Outbox:
    """One job's reports, until they are read. Steps that wait are merged. Not thread-safe."""

    __slots__ = ("_on_first", "unread")

    def __init__(self, on_first: Callable[[], object]) -> None:
        """`on_first` is called when a report arrives and none was unread."""
        self._on_first = on_first
        self.unread: list[Report] = []

    def put(self, report: Report) -> None:
        if not self.unread:
            self.unread.append(report)
            self._on_first()
        elif (
            isinstance(report, Step)
            and isinstance(newest := self.unread[-1], Step)
            and len(newest.token_ids) < _MAX_MERGED_TOKENS
        ):
            newest.token_ids = [*newest.token_ids, *report.token_ids]
            if report.scores:
                newest.scores = [*newest.scores, *report.scores]
        else:
            self.unread.append(report)


class Engine(Protocol):
    name: str
    context_length: int
    vocab_size: int
    max_logprobs: int
    heartbeat: int
    """Rises with any progress that gives no step, such as reading a long prompt."""
    unsupported: dict[str, str]
    """Why it lacks "priority" or "structured_output", for each that it lacks."""

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        """Reports steps up to and including a stop id, or `max_tokens` ids.

        Raises or reports InternalError if this job failed, and UnavailableError if the engine did.
        """

    @property
    def active_jobs(self) -> int:
        """How many jobs the engine itself still holds, waiting or running."""

    @property
    def is_dead(self) -> bool: ...

    def close(self) -> None:
        """Stops the engine and any processes of its own."""
