"""The parts that OpenAI's chat and completion replies share."""

import time
from collections.abc import Sequence
from typing import Any

import msgspec

from tokenwire.v1.generation_pb2 import TokenLogprob, Usage
from tokenwire.wire.constants import FINISH_NAMES
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.translate.extensions import weights_changes

LOGPROB_FLOOR = -9999.0  # JSON has no infinity. OpenAI and vLLM use this value too.


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)


def logprob(token: TokenLogprob) -> float | None:
    return max(token.logprob, LOGPROB_FLOOR) if token.HasField("logprob") else None


def id_name(token: TokenLogprob) -> str:
    return f"token_id:{token.token_id}"


def ending(choice: Any) -> Json:
    """Takes a choice or a chunk of either kind."""
    stop = choice.WhichOneof("stop_reason")
    return {
        "finish_reason": FINISH_NAMES.get(choice.finish_reason),
        "stop_reason": getattr(choice, stop) if stop else None,
        **weights_changes(choice.weights_changes),
    }


def usage(counts: Usage) -> Json:
    return {
        "prompt_tokens": counts.prompt_tokens,
        "completion_tokens": counts.completion_tokens,
        "total_tokens": counts.total_tokens,
        "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
    }


def envelope(first: Any, kind: str) -> Json:
    """Takes a response, or the first chunk of a stream, of either kind."""
    return {"id": first.id, "object": kind, "created": int(time.time()), "model": first.model}


def weights_version(first: Any) -> Json:
    return {"weights_version": first.weights_version} if first.weights_version else {}


def running_usage(chunk: Any) -> Json:
    return {"usage": usage(chunk.running_usage)} if chunk.HasField("running_usage") else {}


def prompt_logprobs(tokens: Sequence[TokenLogprob]) -> msgspec.Raw:
    """vLLM's shape."""
    return json_array(tokens, _by_id)


def _by_id(token: TokenLogprob) -> Json | None:
    if not token.HasField("logprob"):
        return None
    ranked = [
        (token, token.rank or None),
        *((other, rank) for rank, other in enumerate(token.top, 1)),
    ]
    return {
        str(other.token_id): {
            "logprob": logprob(other),
            "rank": rank,
            "decoded_token": other.text,
        }
        for other, rank in ranked
    }
