"""When a failed call is tried again.

gRPC's own retry policy is not used. With it, a blocking stream whose last try finds no healthy
server never ends, not even at its deadline (seen in grpcio 1.86).
"""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import grpc

from tokenwire.errors import OverloadedError, UnavailableError
from tokenwire.wire.status import from_rpc_error

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5.0


class Attempts:
    """The tries of one call, which share its timeout."""

    def __init__(
        self,
        send: Callable[..., Any],
        target: str,
        timeout: float | None,
        max_retries: int,
        max_silence: float | None,
        waits_when_full: bool = False,
    ) -> None:
        """`waits_when_full`: a try that a full queue refuses does not count."""
        self.max_silence = max_silence
        """For a stream, the seconds that it may go without a chunk."""
        self._send = send
        self._target = target
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._max_retries = max_retries
        self._waits_when_full = waits_when_full
        self._retries = 0

    def send(self) -> Any:
        return self._send(timeout=self._time_left())

    async def response(self) -> Any:
        """For a unary call that can be awaited."""
        while True:
            try:
                return await self.send()
            except grpc.RpcError as failure:
                await asyncio.sleep(self.pause_after(failure))

    def pause_after(self, failure: grpc.RpcError, gave_output: bool = False) -> float:
        """Returns the seconds until the next try, or raises the typed error if there is none."""
        error = from_rpc_error(failure)
        backoff = min(_FIRST_PAUSE * 2 ** min(self._retries, 8), _LONGEST_PAUSE)
        pause = (error.retry_after or backoff) * random.uniform(1, 1.3)
        left = self._time_left()
        is_passing = isinstance(error, UnavailableError | OverloadedError)
        if is_passing and not gave_output and (left is None or pause < left):
            if self._waits_when_full and isinstance(error, OverloadedError) and error.retry_after:
                return pause
            if self._retries < self._max_retries:
                self._retries += 1
                return pause
        if isinstance(error, UnavailableError):
            error = UnavailableError(f"{self._target} is unavailable: {error}")
        try:
            raise error from failure
        finally:
            del error  # Otherwise its traceback would keep the request in a cycle.

    def _time_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 0)
