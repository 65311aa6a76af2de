"""Ends a stream whose server has sent nothing for too long. gRPC limits only a whole call."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Cancel = Callable[[], None]
_CHECKS_PER_LIMIT = 20


class SilenceLimit:
    def __init__(self, seconds: float | None) -> None:
        """With `seconds` of None, there is no limit."""
        self.seconds = seconds
        self.waiting_since: float | None = None
        """None while the caller handles a chunk, so that its time does not count as silence."""
        self.was_reached = False
        self._timer: asyncio.TimerHandle | None = None

    def _check(self, cancel: Cancel) -> None:
        since = self.waiting_since
        if since is not None and self.seconds and time.monotonic() - since >= self.seconds:
            self.was_reached = True
            cancel()

    @contextmanager
    def checked_on_the_event_loop(self, cancel: Cancel) -> Iterator[None]:
        self._check_again_and_again(cancel)
        try:
            yield
        finally:
            if self._timer:
                self._timer.cancel()

    def _check_again_and_again(self, cancel: Cancel) -> None:
        self._check(cancel)
        if self.seconds:
            loop, pause = asyncio.get_running_loop(), self.seconds / _CHECKS_PER_LIMIT
            self._timer = loop.call_later(pause, self._check_again_and_again, cancel)

    @contextmanager
    def checked_on_a_thread(self, cancel: Cancel) -> Iterator[None]:
        """For a blocking stream, whose reader cannot check the time while it waits."""
        ended = threading.Event()

        def check_until_ended(seconds: float) -> None:
            while not ended.wait(seconds / _CHECKS_PER_LIMIT):
                self._check(cancel)

        if self.seconds:
            threading.Thread(target=check_until_ended, args=[self.seconds], daemon=True).start()
        try:
            yield
        finally:
            ended.set()
