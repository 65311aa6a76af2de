"""The fields that the Responses and Messages APIs have under Chat Completions' names."""

from collections.abc import Sequence
from typing import Any

import msgspec

from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.generation_pb2 import WeightsChange
from tokenwire.wire import requests
from tokenwire.wire.fields import Fields

_SAMPLING = (
    *("temperature", "top_p", "top_k", "min_p", "seed"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty"),
)
FIELDS = (
    *(*_SAMPLING, "chat_template_kwargs", "cache_salt", "priority", "stream_interval"),
    *("kv_transfer_params", "session_id"),
)
NAMES = {"template_options.kwargs": "chat_template_kwargs"}


def apply(body: Fields, request: ChatRequest, max_tokens: int | None) -> None:
    values = {key: body.data.get(key) for key in _SAMPLING}
    request.sampling.MergeFrom(
        requests.sampling_params(Fields({**values, "max_tokens": max_tokens}))
    )
    request.template_options.kwargs = body.json_text("chat_template_kwargs") or ""
    request.cache_salt = body.string("cache_salt") or ""
    request.priority = body.integer("priority") or 0
    request.stream_interval = body.integer("stream_interval") or 0
    request.kv_transfer_params = requests.kv_transfer_params(body) or ""


def kv_transfer_params(source: Any) -> dict[str, Any]:
    """Takes a response or a chunk of either kind."""
    text = source.kv_transfer_params
    return {"kv_transfer_params": msgspec.Raw(text)} if text else {}


def weights_changes(changes: Sequence[WeightsChange]) -> dict[str, Any]:
    if not changes:
        return {}
    return {
        "weights_changes": [
            {"token_index": change.token_index, "weights_version": change.weights_version}
            for change in changes
        ]
    }
