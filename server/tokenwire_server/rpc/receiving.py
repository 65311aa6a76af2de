"""Takes in a call's request, within a deadline and the memory budget."""

import asyncio
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from tokenwire.errors import DeadlineExceededError, InvalidRequestError, TokenwireError
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import CallMemory, Lease
from tokenwire_server.intake.memory.scanning import protobuf_cost
from tokenwire_server.intake.threads import parse_in_turn

# gRPC shows nothing of a message until all of it is there. One that takes this long to arrive is
# taken to be as large as any can be, and gets as long as that needs on a slow line.
_SLOW_SECONDS = 2.0
_TIMEOUTS_FOR_A_MESSAGE = 5
_SCANNED_FROM = 256 << 10


async def receive(context: Any, lease: Lease, client_timeout: float) -> bytes:
    loop, seconds = asyncio.get_running_loop(), client_timeout * _TIMEOUTS_FOR_A_MESSAGE
    refusal: TokenwireError | None = None

    def on_slow() -> None:
        nonlocal refusal
        try:
            lease.raise_now(costs.body(LIMITS.max_request_bytes))
        except TokenwireError as error:
            refusal = error
        limit.reschedule(loop.time() + (0 if refusal else seconds))

    try:
        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(_SLOW_SECONDS, on_slow)
            data = await context.read()
    except TimeoutError:
        problem = f"the request did not arrive within {seconds:g} seconds"
        raise refusal or DeadlineExceededError(problem) from None
    finally:
        timer.cancel()
        lease.lower_to(costs.CALL)
    if data is grpc.aio.EOF:
        raise InvalidRequestError("the call has no request")
    return data  # type: ignore[no-any-return]


async def parse(kind: Any, data: bytes, memory: CallMemory) -> Any:
    """Left to gRPC, a message that cannot be parsed would be reported as the server's fault."""
    size = memory.message_size = len(data)
    memory.request.raise_now(costs.parsed_request(size))
    try:
        if size > _SCANNED_FROM:
            values = await asyncio.to_thread(protobuf_cost, kind.DESCRIPTOR, data)
            await memory.request.raise_to(costs.parsed_request(size, values))
        return await parse_in_turn(size, partial(kind.FromString, data))
    except (DecodeError, IndexError):
        problem = f"the request is not a valid {kind.__name__}, or its text is not UTF-8"
        raise InvalidRequestError(problem) from None
