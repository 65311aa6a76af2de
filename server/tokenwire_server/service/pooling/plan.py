"""What the plans of pooling calls share: their jobs, and the limit on an input's length."""

from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from tokenwire.errors import (
    ContextLengthError,
    InternalError,
    InvalidRequestError,
)
from tokenwire.v1.embedding_pb2 import (
    ClassifyRequest,
    ClassifyResponse,
    EmbedRequest,
    EmbedResponse,
    RerankRequest,
    RerankResponse,
)
from tokenwire.v1.generation_pb2 import Usage
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import PoolingJob, Routing
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import check_ids, check_range
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.tasks import PoolingTask
from tokenwire_server.work import charge

Request = EmbedRequest | RerankRequest | ClassifyRequest
Response = TypeVar("Response", EmbedResponse, RerankResponse, ClassifyResponse)


class PoolingPlan(Generic[Response]):
    """Construction does only cheap checks. `prepare` and `response` may run in a thread."""

    size: int
    """How many jobs there will be."""
    renders = False
    """Whether a template makes the inputs, which takes more time and memory."""

    def __init__(self, model: ServedModel, task: PoolingTask, request: Request) -> None:
        if request.priority:
            model.require(Capability.PRIORITY, "priority")
        self.model, self.pooler, self._passages = model, task.engine, task.passages
        self.jobs: list[PoolingJob] = []
        self.routing = Routing()
        self._cut: dict[int, int] = {}
        self._truncates = request.truncate
        self.priority, self._cache_salt = request.priority, request.cache_salt
        self._max_tokens: int = self.pooler.context_length
        if request.HasField("max_tokens"):
            check_range(request.max_tokens, "max_tokens", 1, self._max_tokens)
            self._max_tokens = request.max_tokens

    def prepare(self) -> None:
        """Fills `jobs` anew. If it ran out of memory halfway, it is called again."""
        self.jobs, self._cut = [], {}
        self._add_jobs()

    def _add_jobs(self) -> None:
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
        while whole[-1] == self.pooler.pooling.padding_id and len(whole) > 1:
            whole.pop()
        charge(len(whole) * 48)
        check_ids(whole, field, self.pooler.vocab_size, indexed=False)
        self.jobs.append(
            PoolingJob(whole, second_type_from, self.priority, self._cache_salt, self.routing)
        )

    def _note_cut(self, count: int) -> None:
        """For the job that is added next."""
        self._cut[len(self.jobs)] = self._cut.get(len(self.jobs), 0) + count


def sigmoid(scores: Vector) -> Vector:
    """It cannot overflow."""
    shares: Vector = np.exp(-np.logaddexp(0, -scores))
    return shares


def finite_matrix(vectors: Sequence[Vector]) -> Vector:
    if not np.isfinite(matrix := np.stack(vectors)).all():
        raise InternalError("the model gave a value that is not a number; try another --dtype")
    return matrix
