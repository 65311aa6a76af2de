"""The largest requests that are accepted, and the checks that name what is wrong."""

import json
from collections.abc import Collection, Sized
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.model_pb2 import Limits
from tokenwire.wire.constants import MAX_REQUEST_BYTES
from tokenwire.wire.fields import HALF_A_CHARACTER
from tokenwire_server.images.base import MAX_PIXELS

LIMITS = Limits(
    max_request_bytes=MAX_REQUEST_BYTES,
    max_messages=10_000,
    max_tools=1024,
    max_batch_size=4096,
    max_choices=128,
    max_stop_strings=64,
    max_stop_string_length=1024,
    # Past 128 stop ids with the model's own, or 1024 biases or allowed ids, vLLM's sampler dies.
    max_stop_token_ids=96,
    max_token_rules=1024,
    max_logprobs=20,
    max_json_depth=64,
    max_image_bytes=24_000_000,  # As base64, it still fits in a request.
    max_image_pixels=MAX_PIXELS,
    max_images=256,
)


def check_count(items: Sized, field: str, limit: int, *, required: bool = False) -> None:
    if len(items) > limit:
        raise InvalidRequestError(
            f"has {len(items)} entries, and the limit is {limit}",
            field=field,
            numbers={"value": len(items), "limit": limit},
        )
    if required and not len(items):
        raise InvalidRequestError("must not be empty", field=field)


def check_range(value: float, field: str, low: float, high: float) -> None:
    if not low <= value <= high:  # Also catches NaN.
        numbers = {"value": value, "minimum": low, "maximum": high}
        raise InvalidRequestError(
            f"must be from {low} to {high}, not {value}",
            field=field,
            numbers={name: number for name, number in numbers.items() if isinstance(number, int)},
        )


def check_ids(ids: Collection[int], field: str, vocab_size: int, *, indexed: bool = True) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < vocab_size:
        index, bad = next((i, id_) for i, id_ in enumerate(ids) if not 0 <= id_ < vocab_size)
        raise unknown_id(bad, f"{field}[{index}]" if indexed else field, vocab_size)


def unknown_id(token_id: int, field: str, vocab_size: int) -> InvalidRequestError:
    return InvalidRequestError(
        f"{token_id} is not a token id of this vocabulary, whose ids are 0 to {vocab_size - 1}",
        field=field,
        numbers={"value": token_id, "vocab_size": vocab_size},
    )


class MalformedJsonError(Exception):
    pass


def load_json(text: str, field: str) -> Any:
    """Raises MalformedJsonError, which some callers forgive, or InvalidRequestError."""
    too_deep = InvalidRequestError(
        f"is nested more than {LIMITS.max_json_depth} levels deep",
        field=field,
        numbers={"limit": LIMITS.max_json_depth},
    )
    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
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
            raise too_deep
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


def _containers(values: list[Any]) -> list[Any]:
    return [value for value in values if isinstance(value, dict | list)]


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")
