"""Cohere's and vLLM's routes for reranking, and vLLM's for scoring pairs."""

import secrets
from functools import partial

from tokenwire.v1.embedding_pb2 import (
    RerankRequest,
    RerankResponse,
)
from tokenwire.wire import retrieval
from tokenwire.wire.fields import Fields, as_string
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.pooling import shared

_UNSUPPORTED_IN_RERANK = shared.UNSUPPORTED | {
    **dict.fromkeys(("chat_template_kwargs", "max_chunks_per_doc")),
    "rank_fields": ["text"],
    "max_tokens_per_query": 0,
    "add_special_tokens": True,
}
_READ = {*shared.FIELDS, *_UNSUPPORTED_IN_RERANK, "instruction", "max_tokens_per_doc"}
_NAMES_OF_A_PAIR = (
    *(("queries", "documents"), ("queries", "items")),
    *(("data_1", "data_2"), ("text_1", "text_2")),
)


async def rerank(backend: Backend, exchange: Exchange) -> None:
    body = exchange.body
    shows_documents = body.boolean("return_documents") is not False
    request = await exchange.translate(partial(_rerank_request, body, exchange.ignored))
    exchange.name_in_body = partial(shared.name_in_body, body)
    response = await backend.rerank(request, exchange.caller)
    await exchange.respond_with(partial(_ranking, request if shows_documents else None), response)


async def score(backend: Backend, exchange: Exchange) -> None:
    body = exchange.body
    names = next((pair for pair in _NAMES_OF_A_PAIR if pair[1] in body), _NAMES_OF_A_PAIR[0])

    def name_in_body(field: str) -> str:
        head, bracket, rest = field.partition("[")
        given = {"query": names[0], "queries": names[0], "documents": names[1]}.get(head)
        return given + bracket + rest if given else shared.name_in_body(body, field)

    request = await exchange.translate(partial(_score_request, body, names, exchange.ignored))
    exchange.name_in_body = name_in_body
    await exchange.respond_with(_scores, await backend.rerank(request, exchange.caller))


def _score_request(body: Fields, names: tuple[str, str], ignored: Ignored) -> RerankRequest:
    """One query goes with every document, and several go with one each."""
    queries, documents = (body.require(name).strings(name) for name in names)
    request = _without_documents(Fields({**body.data, "query": "", "top_n": None}))
    request.documents.extend(documents)
    if len(queries) == 1:
        request.query = queries[0]
    else:
        request.queries.extend(queries)
    ignored.add_others(body, {*_READ, *names})
    return request


def _rerank_request(body: Fields, ignored: Ignored) -> RerankRequest:
    request = _without_documents(body)
    if not request.top_n:  # To vLLM, 0 is all.
        request.ClearField("top_n")
    if isinstance(body.require("documents").data["documents"], str):
        request.documents.extend(body.strings("documents"))
    else:
        request.documents.extend(_document(*item, ignored) for item in body.items("documents"))
    ignored.add_others(body, {*_READ, "query", "documents", "top_n", "return_documents"})
    return request


def _without_documents(body: Fields) -> RerankRequest:
    refuse_unsupported(body, _UNSUPPORTED_IN_RERANK)
    shared.refuse_activation(body)
    request = retrieval.rerank_request(body)
    if limit := body.integer("max_tokens_per_doc"):
        request.max_document_tokens, request.truncate = limit, True
    shared.read(body, request)
    return request


def _document(value: object, path: str, ignored: Ignored) -> str:
    if not isinstance(value, dict):
        return as_string(value, path)
    ignored.add_others(fields := Fields(value, path), ("text",))
    return fields.require("text").string("text") or ""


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
        "usage": shared.usage(response.usage),
        **({"cut_tokens": cut} if cut else {}),
    }


def _scores(response: RerankResponse) -> Json:
    data = [
        {"index": result.index, "object": "score", "score": result.score}
        | shared.cut_tokens(response.cut_tokens.get(result.index, 0))
        for result in sorted(response.results, key=lambda result: result.index)
    ]
    return shared.listing("score", response, data)
