"""Typed reading of JSON-like data, with errors that name the field."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from tokenwire.errors import InvalidRequestError

_JSON_NAMES = {
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    list: "an array",
    dict: "an object",
    type(None): "null",
}
_OBJECT_TYPES = (dict, Mapping)  # dict comes first because that check is far quicker.
HALF_A_CHARACTER = "contains a lone surrogate: half of a character, as left by cutting an emoji"


def refuse_type(value: object, wanted: str, field: str) -> NoReturn:
    found = _JSON_NAMES.get(type(value), type(value).__name__)
    raise InvalidRequestError(f"must be {wanted}, not {found}", field=field)


def as_string(value: object, field: str) -> str:
    if not isinstance(value, str):
        refuse_type(value, "a string", field)
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidRequestError(HALF_A_CHARACTER, field=field) from None
    return value


def as_integer(value: object, field: str, bits: int = 32) -> int:
    if isinstance(value, float) and value.is_integer():  # Some languages write 5 as 5.0.
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        refuse_type(value, "an integer", field)
    number: int = value.__index__()
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise InvalidRequestError(f"is beyond the range of a {bits}-bit integer", field=field)
    return number


def as_number(value: object, field: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        refuse_type(value, "a number", field)
    try:
        return float(value)
    except OverflowError:
        raise InvalidRequestError("is too large a number", field=field) from None


def as_list(value: Any, field: str) -> list[Any]:
    if isinstance(value, list):
        return value
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        refuse_type(value, "an array", field)
    return list(value)


def as_token_ids(value: object, field: str) -> list[int]:
    ids = as_list(value, field)
    if ids and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 1 << 31:
        return ids
    return [as_integer(item, f"{field}[{index}]") for index, item in enumerate(ids)]


class Fields:
    """A JSON object. A null is the same as a missing key, and reads as None."""

    __slots__ = ("_prefix", "data")

    def __init__(self, data: object, path: str = "") -> None:
        if not isinstance(data, _OBJECT_TYPES):
            refuse_type(data, "an object", path)
        self.data: Mapping[str, Any] = data
        self._prefix = f"{path}." if path else ""

    def __contains__(self, key: str) -> bool:
        return self.data.get(key) is not None

    def path(self, key: str) -> str:
        return self._prefix + key

    def require(self, key: str) -> "Fields":
        if self.data.get(key) is None:
            raise InvalidRequestError("is required", field=self.path(key))
        return self

    def string(self, key: str) -> str | None:
        value = self.data.get(key)
        if value is None or (type(value) is str and value.isascii()):
            return value
        return as_string(value, self._prefix + key)

    def required_string(self, key: str) -> str:
        value = self.data.get(key)
        if type(value) is str and value.isascii():
            return value
        return as_string(self.require(key).data[key], self._prefix + key)

    def integer(self, key: str, bits: int = 32) -> int | None:
        value = self.data.get(key)
        return None if value is None else as_integer(value, self.path(key), bits)

    def number(self, key: str) -> float | None:
        value = self.data.get(key)
        return None if value is None else as_number(value, self.path(key))

    def boolean(self, key: str) -> bool | None:
        value = self.data.get(key)
        if value is not None and not isinstance(value, bool):
            refuse_type(value, "a boolean", self.path(key))
        return value

    def token_ids(self, key: str) -> list[int] | None:
        value = self.data.get(key)
        return None if value is None else as_token_ids(value, self.path(key))

    def items(self, key: str) -> Iterator[tuple[Any, str]]:
        """Yields each element of an array with its path."""
        if (value := self.data.get(key)) is not None:
            path = self.path(key)
            for index, item in enumerate(as_list(value, path)):
                yield item, f"{path}[{index}]"

    def strings(self, key: str) -> list[str]:
        """Reads an array of strings, or one string in place of it."""
        if isinstance(value := self.data.get(key), str):
            return [as_string(value, self.path(key))]
        return [as_string(item, path) for item, path in self.items(key)]

    def object(self, key: str) -> "Fields":
        value = self.data.get(key)
        return Fields({} if value is None else value, self._prefix + key)

    def json_text(self, key: str) -> str | None:
        """Reads an object as JSON text with its key order. A string is taken to be that text."""
        value = self.data.get(key)
        if value is None or isinstance(value, str):
            return self.string(key)
        data = dict(self.object(key).data)
        try:
            text = json.dumps(data, ensure_ascii=False, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequestError(f"is not JSON: {error}", field=self.path(key)) from None
        return as_string(text, self.path(key))
