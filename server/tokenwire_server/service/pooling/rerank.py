"""Rerank: a query and documents in, and the documents by their scores out."""

from collections.abc import Sequence

import numpy as np

from tokenwire.errors import (
    ContextLengthError,
    InvalidRequestError,
)
from tokenwire.v1.embedding_pb2 import RerankRequest, RerankResponse
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import LIMITS, check_count, check_range
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.pooling.plan import PoolingPlan, finite_matrix
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.service.tasks import RerankTask


class RerankPlan(PoolingPlan[RerankResponse]):
    def __init__(self, model: ServedModel, request: RerankRequest) -> None:
        super().__init__(model, model.task_offering(Capability.RERANK, RerankTask), request)
        check_count(request.documents, "documents", LIMITS.max_batch_size, required=True)
        if not request.query:
            raise InvalidRequestError("must not be empty", field="query")
        for name in ("top_n", "max_document_tokens"):
            if request.HasField(name):
                check_range(getattr(request, name), name, 1, (1 << 31) - 1)
        self._request = request
        self.size = len(request.documents)

    def _add_jobs(self) -> None:
        request, passages = self._request, self._passages
        frame = passages.pair
        assert frame
        with blamed_on("query"):
            query = passages.encode(request.query)
        wrapping = len(frame.before) + len(frame.between) + len(frame.after)
        room = self._max_tokens - wrapping
        # A cut must leave a token of each text.
        if room <= (min(len(query), 1) if self._truncates else len(query)):
            count = wrapping + len(query)
            raise ContextLengthError(
                f"takes {count} tokens, and the limit with a document is {self._max_tokens}",
                field="query",
                numbers={"prompt_tokens": count, "context_length": self._max_tokens},
            )
        for index, document in enumerate(request.documents):
            with blamed_on(field := f"documents[{index}]"):
                ids = self._within_own_limit(passages.encode(document), field)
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
            scores = np.exp(-np.logaddexp(0, -scores))  # A sigmoid that cannot overflow.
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


def _query_share(query: int, document: int, room: int) -> int:
    """How many of the query's tokens stay if the longer text is cut first, as `tokenizers` does.

    If both are cut, an odd token goes to the one that was longer, or else to the document.
    """
    half = (room + (query > document)) // 2
    return min(query, max(room - document, half))
