"""What a thread knows of the call that it works for: whether it is still wanted, and its memory.

Outside such a thread nothing is charged or stopped. Work that small runs on the event loop.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_LEAST_TOP_UP = 64 << 10


class Work:
    def __init__(self, credit: int, reserve: Callable[[int], None]) -> None:
        """`credit` bytes are reserved already. `reserve` adds more at once, or raises."""
        self.is_abandoned = False
        self.credit = credit
        self.reserve = reserve
        self.lacks = 0
        """The bytes that could not be reserved, if the work was stopped for that."""


current: ContextVar[Work | None] = ContextVar("work", default=None)


def stop_if_abandoned() -> None:
    if (work := current.get()) and work.is_abandoned:
        raise CancelledError


def charge(size: int) -> None:
    """Call it before taking memory in proportion to the input. It also stops abandoned work."""
    if work := current.get():
        if work.is_abandoned:
            raise CancelledError
        if size > work.credit:
            work.lacks = max(size - work.credit, _LEAST_TOP_UP)
            work.reserve(work.lacks)
            work.credit, work.lacks = work.credit + work.lacks, 0
        work.credit -= size


@contextmanager
def borrowed(size: int) -> Iterator[None]:
    """For memory that is free again after the block."""
    charge(size)
    yield
    charge(-size)
