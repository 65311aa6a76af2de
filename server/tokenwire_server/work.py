"""What a thread knows of the call that it works for: whether it is still wanted, and its memory.

Outside such a thread nothing is charged or stopped. Work that small runs on the event loop.
"""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

_LEAST_TOP_UP = 1 << 20
_MOST_ON_TRIAL = 24 << 10  # Bytes of text. More takes longer than a thread may hold Python's lock.
_is_on_trial = ContextVar("is_on_trial", default=False)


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


class _NeedsThreadError(Exception):
    pass


def try_on_the_loop(task: Callable[[], None]) -> bool:
    """For a task that is likely to be small. False if it was not, and must start anew."""
    token = _is_on_trial.set(True)
    try:
        task()
    except _NeedsThreadError:
        return False
    finally:
        _is_on_trial.reset(token)
    return True


def end_trial_if_large(size: float = math.inf) -> None:
    """Call it before working through `size` bytes, or through a whole conversation."""
    if size > _MOST_ON_TRIAL and _is_on_trial.get():
        raise _NeedsThreadError
