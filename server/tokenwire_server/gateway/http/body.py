"""Takes in a request's JSON body, within a deadline and the memory budget."""

import asyncio
import json
import re
from functools import partial

import msgspec
from starlette.types import Receive

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire.wire.fields import HALF_A_CHARACTER, Fields
from tokenwire_server.gateway.http.errors import SlowRequestError
from tokenwire_server.intake.budget import LARGE_REQUEST, Reservation
from tokenwire_server.intake.json_text import json_cost
from tokenwire_server.intake.limits import LIMITS

_ESCAPED_PAIR = re.compile(rb"\\u[dD]8")
_COUNTED_FROM = 64 << 10  # Bytes. Less is parsed unseen.
_ASSUMED_WIDE = 1 << 20  # Bytes. For less, searching costs more than reserving too much.
_SLOWEST = 64 << 10  # Bytes a second. Each that many give the body another second.
# Bytes of memory for each byte of the body: while it is parsed, and as its values and their proto.
_PARSING, _PARSED = 5, 3


async def receive_body(
    receive: Receive, declared: int, memory: Reservation, seconds: float
) -> bytearray:
    data, more, held = bytearray(), True, memory.size
    started = asyncio.get_running_loop().time()
    while more:
        if (size := max(declared, len(data))) > LIMITS.max_request_bytes:
            raise TooLargeError(
                f"the body has {size} bytes or more; the limit is {LIMITS.max_request_bytes}",
                numbers={"limit": LIMITS.max_request_bytes},
            )
        try:
            async with asyncio.timeout_at(started + seconds + len(data) / _SLOWEST):
                message = await receive()
        except TimeoutError:
            problem = f"the body comes too slowly: {len(data)} bytes in over {seconds:g} seconds"
            raise SlowRequestError(problem) from None
        if message["type"] == "http.disconnect":
            raise ConnectionAbortedError
        data += message["body"]
        if not memory.try_raise_to(size := held + len(data)):
            raise memory.refusal(size)
        more = message.get("more_body", False) or len(data) > LIMITS.max_request_bytes
    return data


async def parse_body(data: bytearray, memory: Reservation) -> tuple[Fields, int]:
    """Also returns the memory that its many values take, beyond their texts. 0 for a short body.

    Afterwards `memory` covers the values, and the proto request that is made of them.
    """
    held = memory.size - len(data)
    if len(data) <= _COUNTED_FROM:
        await memory.add(len(data) * _PARSED)
        return _parse(data), 0
    values, width = (
        await asyncio.to_thread(_cost, data) if len(data) > LARGE_REQUEST else _cost(data)
    )
    await memory.add(values + len(data) * _PARSING * width // 2)
    body = await memory.budget.parse_in_turn(len(data), partial(_parse, data))
    memory.lower_to(held + values + len(data) * (_PARSED + width - 1))
    return body, values


def _cost(data: bytearray) -> tuple[int, int]:
    if not (encoding := json.detect_encoding(data)).startswith("utf-8"):
        data = bytearray(data.decode(encoding, "replace").encode())
    # One character past U+FFFF makes a whole Python string four times as big.
    is_wide = len(data) <= _ASSUMED_WIDE or b"\xf0" in data or _has_escaped_pair(data)
    return json_cost(data), 4 if is_wide else 2 - data.isascii()


def _has_escaped_pair(data: bytearray) -> bool:
    return b"\\" in data and bool(_ESCAPED_PAIR.search(data))


def _parse(data: bytearray) -> Fields:
    try:
        # Besides UTF-8, this takes a byte order mark and UTF-16, as Windows tools save them.
        value = msgspec.json.decode(data.decode(json.detect_encoding(data)))
    except RecursionError:
        problem = f"the body is nested more than {LIMITS.max_json_depth} levels deep"
        raise InvalidRequestError(problem) from None
    except UnicodeDecodeError:
        raise InvalidRequestError("the body is not UTF-8") from None
    except (msgspec.DecodeError, ValueError) as error:
        # Finding out takes a slow second parse, and the message mostly tells.
        if "surrogate" in str(error) or (len(data) <= _COUNTED_FROM and _has_lone_surrogate(data)):
            raise InvalidRequestError(f"the body {HALF_A_CHARACTER}") from None
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return Fields(value)


def _has_lone_surrogate(data: bytearray) -> bool:
    try:
        json.dumps(json.loads(data), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        return True
    except (ValueError, RecursionError):
        pass
    return False
