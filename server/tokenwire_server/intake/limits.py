"""The largest requests that are accepted, and the checks that name what is wrong."""

from collections.abc import Collection, Sized

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.model_pb2 import Limits
from tokenwire.wire.constants import MAX_REQUEST_BYTES
from tokenwire_server.images.base import MAX_PIXELS

CLIENT_TIMEOUT = 60.0
"""The default for how many seconds a client may hold up its own call."""
LIMITS = Limits(
    max_request_bytes=MAX_REQUEST_BYTES,
    max_messages=10_000,
    max_tools=1024,
    max_batch_size=4096,
    max_choices=32_768,
    max_stop_strings=64,
    max_stop_string_length=1024,
    # Past 128 stop ids with the model's own, or 1024 biases or allowed ids, vLLM's sampler dies.
    max_stop_token_ids=96,
    max_token_rules=1024,
    max_logprobs=20,
    max_logprob_token_ids=128,
    max_json_depth=64,
    max_image_bytes=24_000_000,  # As base64, it still fits in a request.
    max_image_pixels=MAX_PIXELS,
    max_images=256,
    max_values=4_000_000,
    max_objects=500_000,
    max_audio_seconds=2 * 3600,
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
