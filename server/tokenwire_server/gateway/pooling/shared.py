"""What the routes that embed, rerank and classify have in common."""

import secrets
import time
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire.v1.embedding_pb2 import ClassifyRequest, EmbedRequest, RerankRequest
from tokenwire.v1.generation_pb2 import Usage
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.json_output import Json

# Fields of vLLM's and Cohere's that would change the answer, each with the value that would not.
UNSUPPORTED = {"truncation_side": "right", "padding": "do_not_pad", "mm_processor_kwargs": None}
FIELDS = {"model", "truncate", "max_tokens", "truncate_prompt_tokens", "priority", "cache_salt"}


def read(body: Fields, request: EmbedRequest | RerankRequest | ClassifyRequest) -> None:
    if (kept := body.integer("truncate_prompt_tokens")) is not None:
        request.truncate = True
        if kept != -1:
            request.max_tokens = kept


def name_in_body(body: Fields, field: str) -> str:
    given = body.data.get("input")
    if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
        field = field.replace("inputs[0]", "inputs")  # Not a batch.
    if field == "max_tokens" and "truncate_prompt_tokens" in body:
        return "truncate_prompt_tokens"
    if field == "prompt_name" and field not in body:
        return "input_type"
    return field.replace("inputs", "input").replace("max_document_tokens", "max_tokens_per_doc")


def refuse_activation(body: Fields) -> None:
    for key in ("use_activation", "normalize"):  # Either value may differ from the model's own.
        if key in body:
            raise UnsupportedError("is not supported: the model's own setting applies", field=key)


def listing(prefix: str, response: Any, data: list[Json]) -> Json:
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "data": data,
        "weights_version": response.weights_version,
        "usage": usage(response.usage),
    }


def cut_tokens(count: int) -> Json:
    return {"cut_tokens": count} if count else {}


def usage(counts: Usage) -> Json:
    return {"prompt_tokens": counts.prompt_tokens, "total_tokens": counts.total_tokens}
