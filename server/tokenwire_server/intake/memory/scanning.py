"""Counts the values in a request before it is parsed, since no parser can be stopped halfway.

A few bytes of JSON or protobuf can become an object of two hundred. Each function returns the
memory that the values will take, and refuses a request that has more of them than the limits allow.
"""

from typing import Any

import numpy as np
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

from tokenwire.errors import TooLargeError
from tokenwire_server.intake.limits import LIMITS

_FASTER_WITH_NUMPY = 8 << 10
_SURELY_FEW, _FEW_IF_LONG = 100_000, 500  # In a long text, each value may be a very long number.
_LONG = _COUNTED_AT_ONCE = 1 << 20
_LONGEST_NUMBER = 400
_OBJECT_BYTES, _VALUE_BYTES, _PACKED_BYTE = 200, 64, 6
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def json_cost(data: bytes | bytearray, field: str = "") -> int:
    objects, values = _count_anywhere(data)
    # The quick count includes marks inside strings, so a high one is checked by the exact count.
    if objects + values > (_FEW_IF_LONG if len(data) > _LONG else _SURELY_FEW):
        objects, values = _count_outside_strings(data, field)
    for count, limit, kind in (
        (objects, LIMITS.max_objects, "objects and arrays"),
        (values, LIMITS.max_values, "values"),
    ):
        if count > limit:
            problem = f"the JSON has {count} {kind}, and the limit is {limit}"
            raise TooLargeError(problem, field=field, numbers={"value": count, "limit": limit})
    return _OBJECT_BYTES * objects + _VALUE_BYTES * values


def _count_anywhere(data: bytes | bytearray) -> tuple[int, int]:
    if len(data) < _FASTER_WITH_NUMPY:
        return data.count(b"{") + data.count(b"["), data.count(b",") + data.count(b":")
    whole, objects, values = np.frombuffer(data, np.uint8), 0, 0
    for start in range(0, len(data), _COUNTED_AT_ONCE):
        part = whole[start : start + _COUNTED_AT_ONCE]
        objects += sum(int(np.count_nonzero(part == mark)) for mark in b"{[")
        values += sum(int(np.count_nonzero(part == mark)) for mark in b",:")
    return objects, values


def _count_outside_strings(data: bytes | bytearray, field: str = "") -> tuple[int, int]:
    counts, quotes, carried = np.zeros(256, np.int64), 0, b""
    for start in range(0, len(data), _COUNTED_AT_ONCE):
        part = (carried + data[start : start + _COUNTED_AT_ONCE]).replace(b"\\\\", b"")
        carried = b"\\" * part.endswith(b"\\")
        characters = np.frombuffer(part.replace(b'\\"', b""), np.uint8)
        is_quote = characters == ord('"')
        is_inside = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        counts += np.bincount(characters[~is_inside], minlength=256)
        is_digit = (characters - ord("0") < 10) & ~is_inside
        if b"\1" * _LONGEST_NUMBER in is_digit.tobytes():  # Reading one takes quadratic time.
            problem = f"the JSON has a number of {_LONGEST_NUMBER} digits or more"
            raise TooLargeError(problem, field=field, numbers={"limit": _LONGEST_NUMBER})
        quotes += int(is_quote.sum())
    return int(counts[list(b"{[")].sum()), int(counts[list(b",:")].sum())


def protobuf_cost(descriptor: Descriptor, data: bytes) -> int:
    """Raises DecodeError or IndexError if the message is malformed."""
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
    return count * _OBJECT_BYTES + packed * _PACKED_BYTE


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The value, and the position after it."""
    value = 0
    for index in range(10):
        value |= ((byte := data[start + index]) & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise DecodeError
