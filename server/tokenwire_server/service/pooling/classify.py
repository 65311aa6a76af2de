"""Classify: texts, ids or chats in, and each one's scores out."""

from collections.abc import Sequence

import numpy as np

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.embedding_pb2 import ClassifyInput, ClassifyRequest, ClassifyResponse
from tokenwire.v1.tokenizer_pb2 import TokenizeChatRequest
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.limits import LIMITS, check_count
from tokenwire_server.prompts.renderer import RenderContext
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.pooling.plan import PoolingPlan, finite_matrix, sigmoid
from tokenwire_server.service.requests.conversation import read_conversation, render
from tokenwire_server.service.requests.texts import blamed_on
from tokenwire_server.service.tasks import PoolingTask


class ClassifyPlan(PoolingPlan[ClassifyResponse]):
    def __init__(self, model: ServedModel, request: ClassifyRequest) -> None:
        super().__init__(model, model.task_offering(Capability.CLASSIFY, PoolingTask), request)
        check_count(request.inputs, "inputs", LIMITS.max_batch_size, required=True)
        self._request = request
        self.size = len(request.inputs)
        self.renders = any(given.messages for given in request.inputs)
        if request.template_options.ByteSize() and not self.renders:
            raise InvalidRequestError("is only for chats", field="template_options")

    def _add_jobs(self) -> None:
        request, before, after = self._request, self._passages.before, self._passages.after
        for index, given in enumerate(request.inputs):
            ids = self._ids_of(given, field := f"inputs[{index}]")
            wraps = given.HasField("text")
            if request.HasField("add_special_tokens"):
                wraps = request.add_special_tokens
            inner = ids[len(before) : len(ids) - len(after)]
            if not wraps and [*before, *inner, *after] == ids:  # A cut must leave those in place.
                ids, wraps = inner, True
            self._add_job(before * wraps, ids, after * wraps, field)

    def _ids_of(self, given: ClassifyInput, field: str) -> list[int]:
        if given.HasField("text") + bool(given.token_ids) + bool(given.messages) != 1:
            raise InvalidRequestError("must have a text, token_ids or messages", field=field)
        if given.messages:
            return self._chat_ids(given, field)
        if given.tools:
            raise InvalidRequestError("are only for a chat", field=f"{field}.tools")
        check_count(given.token_ids, field, LIMITS.max_values)
        with blamed_on(field):
            return list(given.token_ids) or self._passages.encode(given.text)

    def _chat_ids(self, given: ClassifyInput, field: str) -> list[int]:
        self.model.require(Capability.TOKENIZE_CHAT, f"{field}.messages")
        chat = TokenizeChatRequest(
            messages=given.messages,
            tools=given.tools,
            template_options=self._request.template_options,
            cache_salt=self._cache_salt,
        )
        chat.template_options.add_generation_prompt |= False  # Unset, it would mean true.
        try:
            conversation = read_conversation(self.model, chat)
            return list(render(self.model, conversation, RenderContext(self._cache_salt))[0].ids)
        except InvalidRequestError as error:
            if not error.field.startswith("template_options"):
                error.field = f"{field}.{error.field}"
            raise

    def response(self, vectors: Sequence[Vector]) -> ClassifyResponse:
        labels, scores = self.pooler.pooling.labels, finite_matrix(vectors)
        response = ClassifyResponse(model=self.model.facts.name, usage=self.usage(), labels=labels)
        probabilities = self._probabilities(scores)
        for index, row in enumerate(scores):
            response.results.add(
                label=labels[row.argmax()],
                probabilities=probabilities[index].tolist(),
                scores=row.tolist(),
                cut_tokens=self._cut.get(index),
            )
        return response

    def _probabilities(self, scores: Vector) -> Vector:
        pooling = self.pooler.pooling
        if pooling.is_regression or not pooling.normalized:
            return scores[:, :0]
        if pooling.is_multi_label or len(pooling.labels) == 1:
            return sigmoid(scores)
        shares: Vector = np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
        return shares
