"""Rerank: a query and documents in, and the documents by their scores out."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from tokenwire.errors import (
    ContextLengthError,
    InvalidRequestError,
    UnsupportedError,
)
from tokenwire.v1.embedding_pb2 import RerankRequest, RerankResponse
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import LIMITS, check_count, check_range
from tokenwire_server.prompts.jinja.pairs import PairRenderer, QueryFrame
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.pooling.plan import PoolingPlan, finite_matrix, sigmoid
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.service.tasks import RerankTask
from tokenwire_server.tokenizers.base import PairFrame


class RerankPlan(PoolingPlan[RerankResponse]):
    def __init__(self, model: ServedModel, request: RerankRequest) -> None:
        super().__init__(model, model.task_offering(Capability.RERANK, RerankTask), request)
        check_count(request.documents, "documents", LIMITS.max_batch_size, required=True)
        _check_queries(request)
        for name in ("top_n", "max_document_tokens"):
            if request.HasField(name):
                check_range(getattr(request, name), name, 1, (1 << 31) - 1)
        self._request = request
        self.size = len(request.documents)
        self.renders = bool(renderer := model.pair_renderer)
        pooling = self.pooler.pooling
        self._instruction = pooling.prompts.get(pooling.default_prompt_name, "")
        if request.HasField("instruction"):
            if not (renderer and renderer.shows_instruction):
                raise UnsupportedError("has no place in this model's input", field="instruction")
            self._instruction = request.instruction

    def _add_jobs(self) -> None:
        request = self._request
        add_pair = self._adder(request.query, "query") if request.query else None
        for index, document in enumerate(request.documents):
            add = add_pair or self._adder(request.queries[index], f"queries[{index}]")
            with blamed_on(field := f"documents[{index}]"):
                add(document, field)

    def _adder(self, query: str, field: str) -> Callable[[str, str], None]:
        """A function that adds the job for this query and a document."""
        with blamed_on(field):
            if renderer := self.model.pair_renderer:
                frame = renderer.frame(query, self._instruction)
                count = frame.before + frame.after
                self._check_room(count, count, field)
                return partial(self._add_prompted, renderer, frame)
            ids = self._passages.encode(query)
        pair = self._passages.pair
        assert pair
        wrapping = len(pair.before) + len(pair.between) + len(pair.after)
        kept = min(len(ids), 1) if self._truncates else len(ids)  # A cut must leave a token.
        self._check_room(wrapping + kept, wrapping + len(ids), field)
        return partial(self._add_joined, pair, ids, self._max_tokens - wrapping)

    def _check_room(self, least: int, count: int, field: str) -> None:
        if least >= self._max_tokens:
            raise ContextLengthError(
                f"takes {count} tokens, and the limit with a document is {self._max_tokens}",
                field=field,
                numbers={"prompt_tokens": count, "context_length": self._max_tokens},
            )

    def _add_prompted(
        self, renderer: PairRenderer, frame: QueryFrame, document: str, field: str
    ) -> None:
        before, ids, after = renderer.render(frame, document)
        self._add_job(before, self._within_own_limit(ids, field), after, field)

    def _add_joined(
        self, frame: PairFrame, query: list[int], room: int, document: str, field: str
    ) -> None:
        ids = self._within_own_limit(self._passages.encode(document), field)
        kept = _query_share(len(query), len(ids), room) if self._truncates else len(query)
        if kept < len(query):
            self._note_cut(len(query) - kept)
        opening, typed = frame.before + query[:kept], None
        if self.pooler.pooling.uses_token_types and frame.second_type_from is not None:
            typed = len(opening) + frame.second_type_from
        self._add_job(opening + frame.between, ids, frame.after, field, typed)

    def response(self, vectors: Sequence[Vector]) -> RerankResponse:
        response = RerankResponse(
            model=self.model.facts.name, usage=self.usage(), cut_tokens=self._cut
        )
        scores = finite_matrix(vectors)[:, 0]
        if self.pooler.pooling.normalized:
            scores = sigmoid(scores)
        for index in np.argsort(-scores, kind="stable")[: self._request.top_n or None].tolist():
            response.results.add(index=index, score=scores[index])
        return response

    def _within_own_limit(self, ids: list[int], field: str) -> list[int]:
        if not (limit := self._request.max_document_tokens) or len(ids) <= limit:
            return ids
        if not self._truncates:
            raise ContextLengthError(
                f"has {len(ids)} tokens, and max_document_tokens is {limit}",
                field=field,
                numbers={"prompt_tokens": len(ids), "context_length": limit},
            )
        self._note_cut(len(ids) - limit)
        return ids[:limit]


def _check_queries(request: RerankRequest) -> None:
    if not request.queries and not request.query:
        raise InvalidRequestError("must not be empty", field="query")
    if request.queries and (request.query or len(request.queries) != len(request.documents)):
        problem = "must have one entry for each document, and cannot be set beside query"
        raise InvalidRequestError(problem, field="queries")
    for index, query in enumerate(request.queries):
        if not query:
            raise InvalidRequestError("must not be empty", field=f"queries[{index}]")


def _query_share(query: int, document: int, room: int) -> int:
    """How many of the query's tokens stay if the longer text is cut first, as `tokenizers` does.

    If both are cut, an odd token goes to the one that was longer, or else to the document.
    """
    half = (room + (query > document)) // 2
    return min(query, max(room - document, half))
