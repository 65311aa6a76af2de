"""Takes in a request's JSON body, within a deadline and the memory budget."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from starlette.types import Receive

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire.wire.fields import HALF_A_CHARACTER, Fields
from tokenwire_server.gateway.http.compression import Decoder
from tokenwire_server.gateway.http.errors import SlowRequestError
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import Lease
from tokenwire_server.intake.memory.scanning import json_cost
from tokenwire_server.intake.threads import LARGE_REQUEST, parse_in_turn

_ESCAPED_PAIR = re.compile(rb"\\u[dD]8")
_HALF_A_PAIR = re.compile(rb"\\ud[89ab]..(?!\\ud[c-f])", re.IGNORECASE)
_SCANNED_FROM = 64 << 10  # Bytes.
_ASSUMED_WIDE = 1 << 20  # Bytes. For less, searching costs more than reserving too much.
_SLOWEST = 64 << 10  # Bytes a second. Each that many give the body another second.


async def receive_body(
    receive: Receive,
    declared: int,
    decoder: Decoder | None,
    lease: Lease,
    seconds: float,
    confirm_uploader: Callable[[], Awaitable[None]] | None,
) -> bytearray:
    """The size limit holds for the bytes as they are sent, and again once they are decoded."""
    data, received, more = bytearray(), 0, True
    started = asyncio.get_running_loop().time()
    _check_size(declared)
    while more:
        try:
            async with asyncio.timeout_at(started + seconds + received / _SLOWEST):
                message = await receive()
        except TimeoutError:
            problem = f"the body comes too slowly: {received} bytes in over {seconds:g} seconds"
            raise SlowRequestError(problem) from None
        if message["type"] == "http.disconnect":
            raise ConnectionAbortedError
        more = message.get("more_body", False)
        # A compressed body can be large even if it has come whole.
        if confirm_uploader and not received and (more or decoder):
            await confirm_uploader()
        received += len(message["body"])
        _check_size(received)
        if decoder:
            await _add_decoded(data, message["body"], decoder, lease)
        else:
            data += message["body"]
            lease.raise_now(costs.body(len(data)))
    if decoder:
        decoder.finish()
        lease.lower_to(costs.body(len(data)))
    return data


async def _add_decoded(data: bytearray, sent: bytes, decoder: Decoder, lease: Lease) -> None:
    for piece in decoder.pieces(sent):
        _check_size(size := len(data) + len(piece), "the decoded body")
        lease.raise_now(costs.body(size) + decoder.memory(size))
        data += piece
        await asyncio.sleep(0)  # A few bytes can hold many pieces, and other calls must go on.


def _check_size(size: int, name: str = "the body") -> None:
    if size > (limit := LIMITS.max_request_bytes):
        problem = f"{name} has {size} bytes or more; the limit is {limit}"
        raise TooLargeError(problem, numbers={"limit": limit})


async def parse_body(data: bytearray, lease: Lease) -> tuple[Fields, int]:
    """Also returns the memory that its many values take, beyond their texts. 0 for a short body."""
    if (size := len(data)) <= _SCANNED_FROM:
        await lease.raise_to(costs.parsed_request(size, width=2))
        return _parse(data), 0
    values, width = await asyncio.to_thread(_scan, data) if size > LARGE_REQUEST else _scan(data)
    await lease.raise_to(costs.body_being_parsed(size, values, width))
    body = await parse_in_turn(size, partial(_parse, data))
    lease.lower_to(costs.parsed_request(size, values, width))
    return body, values


def _scan(data: bytearray) -> tuple[int, int]:
    """The memory of its values, and the bytes that each character of its strings may take."""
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
        # For half a pair at the end of a string, the parser's message says something else.
        if "surrogate" in str(error) or _HALF_A_PAIR.search(data):
            raise InvalidRequestError(f"the body {HALF_A_CHARACTER}") from None
        raise InvalidRequestError(f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("the body must be a JSON object")
    return Fields(value)
