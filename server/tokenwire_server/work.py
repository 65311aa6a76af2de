"""What a thread knows of the call that it works for: whether it is still wanted, and its memory.

Outside such a thread nothing is charged or stopped. Work that small runs on the event loop.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_LEAST_TOP_UP = 1 << 20


class Work:
    def __init__(self, credit: int, reserve: Callable[[int], None]) -> None:
        """`credit` bytes are reserved already. `reserve` blocks until it has more, or raises."""
        self.is_abandoned = False
        self.credit = credit
        self.reserve = reserve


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
            work.reserve(more := max(size - work.credit, _LEAST_TOP_UP))
            work.credit += more
        work.credit -= size


@contextmanager
def borrowed(size: int) -> Iterator[None]:
    """For memory that is free again after the block."""
    charge(size)
    yield
    charge(-size)
