"""Reads the JSON that callers send, within the limits on its size and depth."""

import json
from typing import Any

import numpy as np

from tokenwire.errors import InvalidRequestError, TooLargeError
from tokenwire.wire.fields import HALF_A_CHARACTER
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.work import charge

_CHARGED_FROM = 128  # A request can have very many such texts.
_FASTER_WITH_NUMPY = 8 << 10
_SURELY_FEW, _FEW_IF_LONG = 100_000, 500  # In a long text, each value may be a very long number.
_LONG = _COUNTED_AT_ONCE = 1 << 20
_LONGEST_NUMBER = 400


def json_cost(data: bytes | bytearray, field: str = "") -> int:
    """The memory that its values take. No parser can be stopped, so they are counted first."""
    objects, values = _count_anywhere(data)
    if objects + values > (
        _FEW_IF_LONG if len(data) > _LONG else _SURELY_FEW
    ):  # Most may be in strings.
        objects, values = _count_outside_strings(data, field)
    for count, limit, kind in (
        (objects, LIMITS.max_objects, "objects and arrays"),
        (values, LIMITS.max_values, "values"),
    ):
        if count > limit:
            problem = f"the JSON has {count} {kind}, and the limit is {limit}"
            raise TooLargeError(problem, field=field, numbers={"value": count, "limit": limit})
    return 200 * objects + 64 * values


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


class MalformedJsonError(Exception):
    pass


def load_json(text: str, field: str) -> Any:
    """Raises MalformedJsonError, which some callers forgive, or InvalidRequestError."""
    if len(text) > _CHARGED_FROM:
        charge(json_cost(text.encode(), field))
    try:
        value = _decode(text.removeprefix("\ufeff"))
    except RecursionError:
        raise _too_deep(field) from None
    except ValueError as error:
        raise MalformedJsonError(str(error)) from None
    if text.count("{") + text.count("[") > LIMITS.max_json_depth:
        level = [value]
        for _ in range(LIMITS.max_json_depth):
            inside = (
                item.values() if isinstance(item, dict) else item for item in _containers(level)
            )
            level = [child for children in inside for child in children]
        if _containers(level):
            raise _too_deep(field)
    if "\\ud" in text or "\\uD" in text:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(HALF_A_CHARACTER, field=field) from None
    return value


def load_valid_json(text: str, field: str) -> Any:
    try:
        return load_json(text, field)
    except MalformedJsonError as error:
        raise InvalidRequestError(f"is not valid JSON: {error}", field=field) from None


def load_json_object(text: str, field: str) -> dict[str, Any]:
    if not isinstance(value := load_valid_json(text, field), dict):
        raise InvalidRequestError("must be a JSON object", field=field)
    return value


def _too_deep(field: str) -> InvalidRequestError:
    limit = LIMITS.max_json_depth
    problem = f"is nested more than {limit} levels deep"
    return InvalidRequestError(problem, field=field, numbers={"limit": limit})


def _containers(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list)]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


_decode = json.JSONDecoder(parse_constant=_refuse_constant).decode
