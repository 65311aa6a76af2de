"""Takes in a call's request, within a deadline and the memory budget."""

import asyncio
import time
import types
from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any, ClassVar

import grpc
from google.protobuf.message import DecodeError

from tokenwire.errors import DeadlineExceededError, InvalidRequestError, TokenwireError
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.host import resident_bytes
from tokenwire_server.intake.memory.leases import CallMemory, Lease
from tokenwire_server.intake.memory.scanning import protobuf_cost
from tokenwire_server.intake.threads import LARGE_REQUEST, parse_in_turn
from tokenwire_server.pacing import pacer

_CHECK_SECONDS, _SURELY_SMALL_SECONDS = 1.0, 0.005
_TIMEOUTS_FOR_A_MESSAGE = 5  # As long as the largest request needs on a slow line.
SCANNED_FROM = 256 << 10


class _Arrival:
    """Watches a request while it arrives, of which gRPC shows nothing until all of it is there.

    So those that are slow share the blame for whatever the process has grown by meanwhile.
    """

    _slow: ClassVar[set["_Arrival"]] = set()

    def __init__(self, lease: Lease, seconds: float) -> None:
        self._lease = lease
        self._loop = asyncio.get_running_loop()
        self._deadline = self._loop.time() + seconds
        self._resident_before = resident_bytes()
        self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)
        self.limit = asyncio.timeout(None)
        self.refusal: TokenwireError | None = None

    def _check(self) -> None:
        if self in self._slow:  # By now, those that came with it are known to be slow too.
            share = max(resident_bytes() - self._resident_before, 0) // len(self._slow)
            self._lease.lower_to(size := costs.body(min(share, LIMITS.max_request_bytes)))
            try:
                self._lease.raise_now(size)
            except TokenwireError as refusal:
                self.refusal = refusal
        self._slow.add(self)
        if self.refusal or self._loop.time() >= self._deadline:
            self.limit.reschedule(0)
        else:
            self._timer = self._loop.call_later(_CHECK_SECONDS, self._check)

    def close(self) -> None:
        self._timer.cancel()
        self._slow.discard(self)
        self._lease.lower_to(costs.CALL)


async def receive(context: Any, lease: Lease, client_timeout: float) -> bytes:
    lease.raise_now(costs.CALL)
    seconds = client_timeout * _TIMEOUTS_FOR_A_MESSAGE
    with closing(_Arrival(lease, seconds)) as arrival:
        try:
            async with arrival.limit:
                data = await _read_after_rests(context)
        except TimeoutError:
            problem = f"the request did not arrive within {seconds:g} seconds"
            raise arrival.refusal or DeadlineExceededError(problem) from None
    if data is grpc.aio.EOF:
        raise InvalidRequestError("the call has no request")
    if len(data) > LARGE_REQUEST:
        pacer().rest()
    return data  # type: ignore[no-any-return]


@types.coroutine
def _read_after_rests(context: Any) -> Generator[Any, None, Any]:
    """`await context.read()`, whose last step copies the request, and waits if the loop rests.

    Otherwise several large requests would all be copied in one pass of the loop.
    """
    started = time.monotonic()
    with closing(context.read()) as reading:
        try:
            while True:
                yield reading.send(None)
                if time.monotonic() - started > _SURELY_SMALL_SECONDS:
                    yield from pacer().until_rested().__await__()
        except StopIteration as end:
            return end.value


async def parse(kind: Any, data: bytes, memory: CallMemory) -> Any:
    """Left to gRPC, a message that cannot be parsed would be reported as the server's fault."""
    size = memory.message_size = len(data)
    memory.request.raise_now(costs.parsed_request(size))
    try:
        if size > SCANNED_FROM:
            values = await asyncio.to_thread(protobuf_cost, kind.DESCRIPTOR, data)
            await memory.request.raise_to(costs.parsed_request(size, values))
        return await parse_in_turn(size, partial(kind.FromString, data))
    except (DecodeError, IndexError):
        problem = f"the request is not a valid {kind.__name__}, or its text is not UTF-8"
        raise InvalidRequestError(problem) from None
