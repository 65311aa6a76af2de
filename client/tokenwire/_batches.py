"""`embed` and `rerank` as several calls, whose replies are joined. There is no I/O here."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tokenwire import options
from tokenwire._calls import Options, PreparedCall, Prompts, Result, checked_fields
from tokenwire._replies import EmbedReply, RerankReply
from tokenwire.errors import TokenwireError
from tokenwire.v1.embedding_pb2 import EmbedResponse, RankedDocument, RerankResponse
from tokenwire.v1.generation_pb2 import Usage
from tokenwire.wire import retrieval
from tokenwire.wire.fields import as_list, as_string
from tokenwire.wire.requests import read_prompts

_Item = TypeVar("_Item")
_MAX_ITEMS = 1024
_MAX_BYTES = 4 << 20
_INDEXED = re.compile(r"^(inputs|documents)\[(\d+)\]")


@dataclass(frozen=True)
class Batches(Generic[Result]):
    calls: dict[int, PreparedCall[Any]]
    """By the position of each call's first item in the caller's list."""
    join: Callable[[dict[int, Any]], Result]
    """Makes one result from the responses, which have the same keys as `calls`."""


@contextmanager
def counting_from(first: int) -> Iterator[None]:
    """Rewrites an error's index within one batch as the index in the caller's whole list."""
    try:
        yield
    except TokenwireError as error:
        error.field = _INDEXED.sub(
            lambda found: f"{found[1]}[{int(found[2]) + first}]", error.field
        )
        raise


def embed(inputs: Prompts, given: Options) -> Batches[EmbedReply]:
    body, calls = checked_fields(given, options.EmbedOptions, inputs=inputs), {}
    for first, batch in _split(read_prompts(body, "inputs"), lambda prompt: prompt.ByteSize()):
        request = retrieval.embed_request(body)
        request.inputs.extend(batch)
        calls[first] = PreparedCall("embedding", "Embed", request, given, _unchanged)

    def join(responses: dict[int, EmbedResponse]) -> EmbedReply:
        embeddings = [item for response in responses.values() for item in response.embeddings]
        cut = {index: item.cut_tokens for index, item in enumerate(embeddings) if item.cut_tokens}
        return EmbedReply([item.values[:] for item in embeddings], _usage(responses), cut)

    return Batches(calls, join)


def rerank(query: str, documents: Sequence[str], given: Options) -> Batches[RerankReply]:
    body, calls = checked_fields(given, options.RerankOptions, query=query), {}
    texts = [
        as_string(text, f"documents[{n}]") for n, text in enumerate(as_list(documents, "documents"))
    ]
    for first, batch in _split(texts, lambda text: len(text.encode())):
        request = retrieval.rerank_request(body)
        request.documents.extend(batch)
        if (limit := body.integer("max_document_tokens")) is not None:
            request.max_document_tokens = limit
        calls[first] = PreparedCall("embedding", "Rerank", request, given, _unchanged)

    def join(responses: dict[int, RerankResponse]) -> RerankReply:
        results, cut = [], dict[int, int]()
        for first, response in responses.items():
            results += [
                RankedDocument(index=first + r.index, score=r.score) for r in response.results
            ]
            cut |= {first + index: count for index, count in response.cut_tokens.items()}
        results.sort(key=lambda ranked: (-ranked.score, ranked.index))
        return RerankReply(results[: body.integer("top_n")], _usage(responses), cut)

    return Batches(calls, join)


def _split(
    items: list[_Item], size_of: Callable[[_Item], int]
) -> Iterator[tuple[int, list[_Item]]]:
    first = size = 0
    for index, item in enumerate(items):
        item_size = size_of(item)
        if index > first and (index - first == _MAX_ITEMS or size + item_size > _MAX_BYTES):
            yield first, items[first:index]
            first, size = index, 0
        size += item_size
    if items:
        yield first, items[first:]


def _usage(responses: dict[int, Any]) -> Usage:
    count = sum(response.usage.prompt_tokens for response in responses.values())
    return Usage(prompt_tokens=count, total_tokens=count)


def _unchanged(response: Any) -> Any:
    return response
