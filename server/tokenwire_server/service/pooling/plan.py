"""Embed and Rerank: a request as jobs for the engine, and the engine's vectors as a response."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from tokenwire.errors import (
    ContextLengthError,
    InternalError,
    InvalidRequestError,
    UnsupportedError,
)
from tokenwire.v1.completion_pb2 import Prompt
from tokenwire.v1.embedding_pb2 import EmbedRequest, EmbedResponse, RerankRequest, RerankResponse
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import PoolingJob
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import LIMITS, check_count, check_ids, check_range
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.work import charge

Response = TypeVar("Response", EmbedResponse, RerankResponse)
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # As sentence-transformers looks for them.


class PoolingPlan(Generic[Response]):
    """Construction does only cheap checks. `prepare` and `response` may run in a thread."""

    size: int
    """How many jobs there will be."""

    def __init__(self, model: ServedModel, request: EmbedRequest | RerankRequest) -> None:
        assert model.pooler
        if request.priority:
            model.require(Capability.PRIORITY, "priority")
        self.model, self.pooler = model, model.pooler
        self.jobs: list[PoolingJob] = []
        self._cut: dict[int, int] = {}
        self._truncates = request.truncate
        self._scheduling = request.priority, request.cache_salt
        self._max_tokens: int = self.pooler.context_length
        if request.HasField("max_tokens"):
            check_range(request.max_tokens, "max_tokens", 1, self._max_tokens)
            self._max_tokens = request.max_tokens

    def prepare(self) -> None:
        raise NotImplementedError

    def response(self, vectors: Sequence[Vector]) -> Response:
        raise NotImplementedError

    def usage(self) -> Usage:
        count = sum(len(job.ids) for job in self.jobs)
        return Usage(prompt_tokens=count, total_tokens=count)

    def _add_job(
        self,
        before: list[int],
        ids: list[int],
        after: list[int],
        field: str,
        second_type_from: int | None = None,
    ) -> None:
        """Only `ids` may be cut."""
        fixed: int = len(before) + len(after)
        limit: int = self._max_tokens
        if (count := fixed + len(ids)) > limit:
            if not self._truncates or fixed >= limit:
                advice = "" if self._truncates else "; shorten it, or ask for it to be truncated"
                raise ContextLengthError(
                    f"makes an input of {count} tokens, and the limit is {limit}{advice}",
                    field=field,
                    numbers={"prompt_tokens": count, "context_length": limit},
                )
            self._note_cut(count - limit)
        if not (whole := [*before, *ids[: limit - fixed], *after]):
            raise InvalidRequestError("gives an input with no tokens", field=field)
        charge(len(whole) * 48)
        check_ids(whole, field, self.pooler.vocab_size, indexed=False)
        self.jobs.append(PoolingJob(whole, second_type_from, *self._scheduling))

    def _note_cut(self, count: int) -> None:
        """For the job that is added next."""
        self._cut[len(self.jobs)] = self._cut.get(len(self.jobs), 0) + count


class EmbedPlan(PoolingPlan[EmbedResponse]):
    def __init__(self, model: ServedModel, request: EmbedRequest) -> None:
        model.require(Capability.EMBED)
        super().__init__(model, request)
        check_count(request.inputs, "inputs", LIMITS.max_batch_size, required=True)
        self._request = request
        self.size = len(request.inputs)
        self._prompt = self._named_prompt()
        self._dimensions = self._checked_dimensions()

    def prepare(self) -> None:
        request, passages = self._request, self.model.passages
        wraps = request.add_special_tokens or not request.HasField("add_special_tokens")
        before, after = (passages.before, passages.after) if wraps else ([], [])
        for index, given in enumerate(request.inputs):
            field = f"inputs[{index}]"
            if given.token_ids:
                ids = self._own_ids(given, field)
            elif given.HasField("text"):
                with blamed_on(field):
                    ids = passages.encode(given.text, self._prompt)
            else:
                raise InvalidRequestError("must have a text or at least one id", field=field)
            self._add_job(before, ids, after, field)

    def response(self, vectors: Sequence[Vector]) -> EmbedResponse:
        response = EmbedResponse(model=self.model.facts.name, usage=self.usage())
        matrix = _finite(vectors)[:, : self._dimensions]
        if self.pooler.pooling.normalized:
            matrix = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        for index, row in enumerate(matrix):
            response.embeddings.add(values=row.tolist(), cut_tokens=self._cut.get(index))
        return response

    def _own_ids(self, given: Prompt, field: str) -> list[int]:
        """The caller's ids, less any wrapping that will be put back after a cut."""
        check_count(given.token_ids, field, LIMITS.max_values)
        request, passages, ids = self._request, self.model.passages, list(given.token_ids)
        if given.text:
            raise InvalidRequestError("must have text or token_ids, not both", field=field)
        if request.prompt_name:
            raise InvalidRequestError("is only for texts, not for ids", field="prompt_name")
        if request.HasField("add_special_tokens"):
            return ids
        inner = ids[len(passages.before) : len(ids) - len(passages.after)]
        # Another tokenizer's ids are often all within range, and would give a wrong vector.
        if len(inner) == len(ids) or [*passages.before, *inner, *passages.after] != ids:
            raise InvalidRequestError(
                "has ids that nothing shows to be this model's. LangChain's OpenAIEmbeddings sends "
                "another tokenizer's: give it check_embedding_ctx_length=False. Otherwise send "
                "text, or ids with the model's special tokens, or set add_special_tokens",
                field=field,
            )
        return inner

    def _named_prompt(self) -> str:
        pooling, request = self.pooler.pooling, self._request
        name = (
            request.prompt_name if request.HasField("prompt_name") else pooling.default_prompt_name
        )
        prompts = pooling.prompts
        if name == "document" and prompts:  # Many models have a prompt for queries alone.
            return next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), "")
        if name and name not in prompts:
            has = (
                f"has only {', '.join(prompts)}"
                if prompts
                else "names none; write it into the text"
            )
            problem = f"{name[:40]!r} is no prompt of this model's, which {has}"
            raise UnsupportedError(problem, field="prompt_name")
        return prompts.get(name, "")

    def _checked_dimensions(self) -> int:
        pooling, whole, asked = (
            self.pooler.pooling,
            self.pooler.dimensions,
            self._request.dimensions,
        )
        if not self._request.HasField("dimensions") or asked == whole:
            return whole
        if not pooling.can_shorten:
            problem = (
                f"must be {whole}: the model does not say that it was trained for shorter vectors"
            )
            raise UnsupportedError(problem, field="dimensions")
        check_range(asked, "dimensions", 1, whole)
        if (sizes := pooling.trained_dimensions) and asked not in sizes:
            problem = f"must be one of {', '.join(map(str, sizes))}, not {asked}"
            raise InvalidRequestError(problem, field="dimensions")
        return asked


class RerankPlan(PoolingPlan[RerankResponse]):
    def __init__(self, model: ServedModel, request: RerankRequest) -> None:
        model.require(Capability.RERANK)
        super().__init__(model, request)
        check_count(request.documents, "documents", LIMITS.max_batch_size, required=True)
        if not request.query:
            raise InvalidRequestError("must not be empty", field="query")
        for name in ("top_n", "max_document_tokens"):
            if request.HasField(name):
                check_range(getattr(request, name), name, 1, (1 << 31) - 1)
        self._request = request
        self.size = len(request.documents)

    def prepare(self) -> None:
        request, passages = self._request, self.model.passages
        frame = passages.pair
        assert frame
        with blamed_on("query"):
            opening = frame.before + passages.encode(request.query)
        typed = None
        if self.pooler.pooling.uses_token_types and frame.second_type_from is not None:
            typed = len(opening) + frame.second_type_from
        opening += frame.between
        if (count := len(opening) + len(frame.after)) >= self._max_tokens:
            raise ContextLengthError(
                f"takes {count} tokens, and the limit with a document is {self._max_tokens}",
                field="query",
                numbers={"prompt_tokens": count, "context_length": self._max_tokens},
            )
        for index, document in enumerate(request.documents):
            with blamed_on(field := f"documents[{index}]"):
                ids = passages.encode(document)
            self._add_job(opening, self._within_own_limit(ids, field), frame.after, field, typed)

    def response(self, vectors: Sequence[Vector]) -> RerankResponse:
        response = RerankResponse(
            model=self.model.facts.name, usage=self.usage(), cut_tokens=self._cut
        )
        scores = _finite(vectors)[:, 0]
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


def _finite(vectors: Sequence[Vector]) -> Vector:
    if not np.isfinite(matrix := np.stack(vectors)).all():
        raise InternalError("the model gave a value that is not a number; try another --dtype")
    return matrix
