"""Takes in a call's request, within a deadline and the memory budget."""

import asyncio
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from tokenwire.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    TokenwireError,
    TooLargeError,
)
from tokenwire_server.intake.budget import Reservation
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.limits import LIMITS

# gRPC shows nothing of a message until all of it is there. One that takes this long to arrive is
# taken to be as large as any can be, and gets as long as that needs on a slow line.
_SLOW_SECONDS = 2.0
_TIMEOUTS_FOR_A_MESSAGE = 5
_COUNTED_FROM = 256 << 10
_FIELD_BYTES, _PACKED_BYTE = 200, 6
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


async def receive(context: Any, memory: Reservation, client_timeout: float) -> bytes:
    loop, held = asyncio.get_running_loop(), memory.size
    failure: TokenwireError | None = None

    def on_slow() -> None:
        nonlocal failure
        seconds = client_timeout * _TIMEOUTS_FOR_A_MESSAGE
        failure = DeadlineExceededError(f"the request did not arrive within {seconds:g} seconds")
        if not memory.try_raise_to(size := held + LIMITS.max_request_bytes):
            failure, seconds = memory.refusal(size), 0
        limit.reschedule(loop.time() + seconds)

    try:
        async with asyncio.timeout(None) as limit:
            timer = loop.call_later(_SLOW_SECONDS, on_slow)
            data = await context.read()
    except TimeoutError:
        assert failure
        raise failure from None
    finally:
        timer.cancel()
        memory.lower_to(held)
    if data is grpc.aio.EOF:
        raise InvalidRequestError("the call has no request")
    return data  # type: ignore[no-any-return]


async def parse(kind: Any, data: bytes, caller: Caller) -> Any:
    """Left to gRPC, a message that cannot be parsed would be reported as the server's fault."""
    caller.request_size, memory = len(data), caller.memory
    if not memory.try_raise_to(size := memory.size + 3 * len(data)):  # It is here, so no waiting.
        raise memory.refusal(size)
    try:
        if len(data) > _COUNTED_FROM:
            await memory.add(await asyncio.to_thread(_cost_of_fields, kind.DESCRIPTOR, data))
        return await memory.budget.parse_in_turn(len(data), partial(kind.FromString, data))
    except (DecodeError, IndexError):
        problem = f"the request is not a valid {kind.__name__}, or its text is not UTF-8"
        raise InvalidRequestError(problem) from None


def _cost_of_fields(descriptor: Descriptor, data: bytes) -> int:
    """Two bytes on the wire can be a message of two hundred, so the fields are counted first."""
    count = packed = 0
    pending = [(descriptor, 0, len(data))]
    while pending:
        descriptor, position, end = pending.pop()
        while position < end:
            if (count := count + 1) > (limit := LIMITS.max_objects):
                problem = f"the request has more than {limit} fields"
                raise TooLargeError(problem, numbers={"limit": limit})
            tag, position = _varint(data, position)
            if tag & 7 == _VARINT:
                position = _varint(data, position)[1]
            elif tag & 7 == _LENGTH_DELIMITED:
                length, position = _varint(data, position)
                field: Any = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
                if field and field.message_type:
                    pending.append((field.message_type, position, position + length))
                elif field and field.type not in (field.TYPE_STRING, field.TYPE_BYTES):
                    packed += min(length, len(data))
                position += length
            else:
                position += _FIXED_SIZES.get(tag & 7, 0)
    return count * _FIELD_BYTES + packed * _PACKED_BYTE


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for index in range(10):
        value |= ((byte := data[start + index]) & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
