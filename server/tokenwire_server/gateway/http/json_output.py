"""Encodes the JSON of responses and of server-sent events."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

Json = dict[str, Any]
_ITEMS_AT_ONCE = 256


def json_array(items: Sequence[Any], convert: Callable[[Any], object] | None = None) -> msgspec.Raw:
    """Encodes a few items at a time, so that a long array is never all Python objects."""
    data = bytearray(b"[")
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        part = items[start : start + _ITEMS_AT_ONCE]
        data += (
            b"," * bool(start)
            + msgspec.json.encode([*map(convert, part)] if convert else part)[1:-1]
        )
    data += b"]"
    return msgspec.Raw(data)


def named_event(data: Json) -> bytes:
    """A server-sent event that has the name of its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))
