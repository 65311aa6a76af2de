"""Ends a task's wait with an error that the task's caller can be shown."""

import asyncio
from typing import Any

from tokenwire.errors import TokenwireError


class Interruptible:
    """A `with` block around a wait. It may be entered again and again, by one task."""

    __slots__ = ("_has_cancelled", "_task", "failure")

    def __init__(self) -> None:
        self.failure: TokenwireError | None = None
        self._task: asyncio.Task[Any] | None = None
        self._has_cancelled = False

    @property
    def is_waiting(self) -> bool:
        return self._task is not None

    def interrupt(self, failure: TokenwireError) -> None:
        """The block raises the first failure: now, or else whenever it is entered next."""
        if self.failure is None:
            self.failure = failure
            self._has_cancelled = bool(self._task and self._task.cancel())

    def __enter__(self) -> None:
        if self.failure:
            raise self.failure
        self._task = asyncio.current_task()

    def __exit__(self, kind: object, *_: object) -> None:
        task, self._task = self._task, None
        if task and self.failure and self._has_cancelled:
            self._has_cancelled = False
            # If the task was also cancelled by someone else, that cancellation goes on.
            if not task.uncancel() and kind is asyncio.CancelledError:
                raise self.failure from None
