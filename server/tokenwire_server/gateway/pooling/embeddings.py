"""OpenAI's route for embeddings."""

import base64
import struct
from functools import partial
from typing import Any

import msgspec

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.embedding_pb2 import (
    EmbedRequest,
    EmbedResponse,
)
from tokenwire.wire import retrieval
from tokenwire.wire.fields import Fields
from tokenwire.wire.requests import read_prompts
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.pooling import shared

_UNSUPPORTED_IN_EMBED = shared.UNSUPPORTED | {"embed_dtype": "float32", "messages": None}
_READ_BY_EMBED = {
    *(*shared.FIELDS, *_UNSUPPORTED_IN_EMBED, "input", "encoding_format", "endianness"),
    *("dimensions", "prompt_name", "input_type", "add_special_tokens"),
}


async def embed(backend: Backend, exchange: Exchange) -> None:
    body = exchange.body
    if (encoding := body.string("encoding_format") or "float") not in ("float", "base64"):
        problem = f"must be 'float' or 'base64', not {encoding[:40]!r}"
        raise InvalidRequestError(problem, field="encoding_format")
    order = ">" if body.string("endianness") == "big" else "<"
    request = await exchange.translate(partial(_embed_request, body, exchange.ignored))
    exchange.name_in_body = partial(shared.name_in_body, body)
    response = await backend.embed(request, exchange.caller)
    await exchange.respond_with(
        partial(_embeddings, order if encoding == "base64" else None), response
    )


def _embed_request(body: Fields, ignored: Ignored) -> EmbedRequest:
    refuse_unsupported(body, _UNSUPPORTED_IN_EMBED)
    request = retrieval.embed_request(body)
    request.inputs.extend(read_prompts(body, "input"))
    if "input_type" in body and "prompt_name" not in body:
        request.prompt_name = body.string("input_type") or ""
    shared.refuse_activation(body)
    shared.read(body, request)
    ignored.add_others(body, _READ_BY_EMBED)
    return request


def _embeddings(byte_order: str | None, response: EmbedResponse) -> Json:
    """With a byte order, the vectors are written in base64."""
    data = []
    for index, embedding in enumerate(response.embeddings):
        values: Any = embedding.values[:]
        if byte_order:
            values = base64.b64encode(struct.pack(f"{byte_order}{len(values)}f", *values)).decode()
        else:
            values = msgspec.Raw(msgspec.json.encode(values))
        cut = shared.cut_tokens(embedding.cut_tokens)
        data.append({"object": "embedding", "index": index, "embedding": values, **cut})
    return shared.listing("embd", response, data)
