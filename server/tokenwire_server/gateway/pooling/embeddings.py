"""OpenAI's route for embeddings, and Cohere's and vLLM's for reranking."""

import base64
import secrets
import struct
import time
from functools import partial
from typing import Any

import msgspec

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.embedding_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from tokenwire.v1.generation_pb2 import Usage
from tokenwire.wire import retrieval
from tokenwire.wire.fields import Fields, as_string
from tokenwire.wire.requests import read_prompts
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error

# Fields of vLLM's and Cohere's that would change the answer, each with the value that would not.
_UNSUPPORTED = {"truncation_side": "right", "padding": "do_not_pad", "mm_processor_kwargs": None}
_UNSUPPORTED_IN_EMBED = _UNSUPPORTED | {"embed_dtype": "float32", "messages": None}
_UNSUPPORTED_IN_RERANK = _UNSUPPORTED | {
    **dict.fromkeys(("instruction", "chat_template_kwargs", "max_chunks_per_doc")),
    "rank_fields": ["text"],
    "max_tokens_per_query": 0,
    "add_special_tokens": True,
}
_SHARED = {"model", "truncate", "max_tokens", "truncate_prompt_tokens", "priority", "cache_salt"}
_READ_BY_EMBED = {
    *(*_SHARED, *_UNSUPPORTED_IN_EMBED, "input", "encoding_format", "endianness"),
    *("dimensions", "prompt_name", "input_type", "add_special_tokens"),
}
_READ_BY_RERANK = {
    *(*_SHARED, *_UNSUPPORTED_IN_RERANK, "query", "documents", "top_n"),
    *("return_documents", "max_tokens_per_doc"),
}


class RetrievalApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        post = partial(Route, send_error=send_error, methods=("POST",), has_body=True)
        reranking = dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), post(self._rerank))
        return {"/v1/embeddings": post(self._embed), **reranking}

    async def _embed(self, exchange: Exchange) -> None:
        body = exchange.body
        if (encoding := body.string("encoding_format") or "float") not in ("float", "base64"):
            problem = f"must be 'float' or 'base64', not {encoding[:40]!r}"
            raise InvalidRequestError(problem, field="encoding_format")
        order = ">" if body.string("endianness") == "big" else "<"
        request = await exchange.translate(partial(_embed_request, body, exchange.ignored))
        exchange.name_in_body = partial(_name_in_body, body)
        response = await self._backend.embed(request, exchange.caller)
        await exchange.respond_with(
            partial(_embeddings, order if encoding == "base64" else None), response
        )

    async def _rerank(self, exchange: Exchange) -> None:
        body = exchange.body
        shows_documents = body.boolean("return_documents") is not False
        request = await exchange.translate(partial(_rerank_request, body, exchange.ignored))
        exchange.name_in_body = partial(_name_in_body, body)
        response = await self._backend.rerank(request, exchange.caller)
        await exchange.respond_with(
            partial(_ranking, request if shows_documents else None), response
        )


def _embed_request(body: Fields, ignored: Ignored) -> EmbedRequest:
    refuse_unsupported(body, _UNSUPPORTED_IN_EMBED)
    request = retrieval.embed_request(body)
    request.inputs.extend(read_prompts(body, "input"))
    if "input_type" in body and "prompt_name" not in body:
        request.prompt_name = body.string("input_type") or ""
    _read_shared(body, request)
    ignored.add_others(body, _READ_BY_EMBED)
    return request


def _rerank_request(body: Fields, ignored: Ignored) -> RerankRequest:
    refuse_unsupported(body, _UNSUPPORTED_IN_RERANK)
    request = retrieval.rerank_request(body)
    if not request.top_n:  # To vLLM, 0 is all.
        request.ClearField("top_n")
    if isinstance(body.require("documents").data["documents"], str):
        request.documents.extend(body.strings("documents"))
    else:
        request.documents.extend(_document(*item, ignored) for item in body.items("documents"))
    if limit := body.integer("max_tokens_per_doc"):
        request.max_document_tokens, request.truncate = limit, True
    _read_shared(body, request)
    ignored.add_others(body, _READ_BY_RERANK)
    return request


def _document(value: object, path: str, ignored: Ignored) -> str:
    if not isinstance(value, dict):
        return as_string(value, path)
    ignored.add_others(fields := Fields(value, path), ("text",))
    return fields.require("text").string("text") or ""


def _read_shared(body: Fields, request: EmbedRequest | RerankRequest) -> None:
    for key in ("use_activation", "normalize"):  # Either value may differ from the model's own.
        if key in body:
            raise UnsupportedError("is not supported: the model's own setting applies", field=key)
    if (kept := body.integer("truncate_prompt_tokens")) is not None:
        request.truncate = True
        if kept != -1:
            request.max_tokens = kept


def _name_in_body(body: Fields, field: str) -> str:
    given = body.data.get("input")
    if not (isinstance(given, list) and given and isinstance(given[0], str | list)):
        field = field.replace("inputs[0]", "inputs")  # Not a batch.
    if field == "max_tokens" and "truncate_prompt_tokens" in body:
        return "truncate_prompt_tokens"
    if field == "prompt_name" and field not in body:
        return "input_type"
    return field.replace("inputs", "input").replace("max_document_tokens", "max_tokens_per_doc")


def _embeddings(byte_order: str | None, response: EmbedResponse) -> Json:
    """With a byte order, the vectors are written in base64."""
    data = []
    for index, embedding in enumerate(response.embeddings):
        values: Any = embedding.values[:]
        if byte_order:
            values = base64.b64encode(struct.pack(f"{byte_order}{len(values)}f", *values)).decode()
        else:
            values = msgspec.Raw(msgspec.json.encode(values))
        cut = {"cut_tokens": embedding.cut_tokens} if embedding.cut_tokens else {}
        data.append({"object": "embedding", "index": index, "embedding": values, **cut})
    return {
        "id": f"embd-{secrets.token_hex(12)}",
        "object": "list",
        "created": int(time.time()),
        "model": response.model,
        "data": data,
        "weights_version": response.weights_version,
        "usage": _usage(response.usage),
    }


def _ranking(request: RerankRequest | None, response: RerankResponse) -> Json:
    """With the request, each result repeats its document."""
    results: list[Json] = []
    for result in response.results:
        document = {"document": {"text": request.documents[result.index]}} if request else {}
        results.append({"index": result.index, "relevance_score": result.score, **document})
    cut = {str(index): count for index, count in sorted(response.cut_tokens.items())}
    return {
        "id": f"rerank-{secrets.token_hex(12)}",
        "model": response.model,
        "results": results,
        "weights_version": response.weights_version,
        "usage": _usage(response.usage),
        **({"cut_tokens": cut} if cut else {}),
    }


def _usage(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt_tokens, "total_tokens": usage.total_tokens}
