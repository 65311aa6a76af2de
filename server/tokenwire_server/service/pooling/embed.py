"""Embed: texts or ids in, and a vector for each out."""

from collections.abc import Sequence

import numpy as np

from tokenwire.errors import (
    InvalidRequestError,
    UnsupportedError,
)
from tokenwire.v1.completion_pb2 import Prompt
from tokenwire.v1.embedding_pb2 import EmbedRequest, EmbedResponse
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import LIMITS, check_count, check_range
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.pooling.plan import PoolingPlan, finite_matrix
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.service.tasks import EmbedTask

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # As sentence-transformers looks for them.


class EmbedPlan(PoolingPlan[EmbedResponse]):
    def __init__(self, model: ServedModel, request: EmbedRequest) -> None:
        super().__init__(model, model.task_offering(Capability.EMBED, EmbedTask), request)
        check_count(request.inputs, "inputs", LIMITS.max_batch_size, required=True)
        self._request = request
        self.size = len(request.inputs)
        self._prompt = self._named_prompt()
        self._dimensions = self._checked_dimensions()

    def _add_jobs(self) -> None:
        request, passages = self._request, self._passages
        wraps = request.add_special_tokens or not request.HasField("add_special_tokens")
        before, after = (passages.before, passages.after) if wraps else ([], [])
        for index, given in enumerate(request.inputs):
            field = f"inputs[{index}]"
            if given.images:
                raise UnsupportedError("cannot be embedded", field=f"{field}.images")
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
        matrix = finite_matrix(vectors)[:, : self._dimensions]
        if self.pooler.pooling.normalized:
            matrix = matrix / np.maximum(np.linalg.norm(matrix, axis=1, keepdims=True), 1e-12)
        for index, row in enumerate(matrix):
            response.embeddings.add(values=row.tolist(), cut_tokens=self._cut.get(index))
        return response

    def _own_ids(self, given: Prompt, field: str) -> list[int]:
        """The caller's ids, less any wrapping that will be put back after a cut."""
        check_count(given.token_ids, field, LIMITS.max_values)
        request, passages, ids = self._request, self._passages, list(given.token_ids)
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
