"""Reads the JSON that callers send, within the limits on its size and depth."""

import json
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.wire.fields import HALF_A_CHARACTER
from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.intake.memory.scanning import json_cost
from tokenwire_server.work import charge

_CHARGED_FROM = 128  # A request can have very many such texts.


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
