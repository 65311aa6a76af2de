"""Embed, rerank and classify requests without their inputs, for the client and the gateway."""

from typing import Any

from tokenwire.v1.completion_pb2 import Prompt
from tokenwire.v1.embedding_pb2 import ClassifyInput, ClassifyRequest, EmbedRequest, RerankRequest
from tokenwire.wire.fields import Fields


def embed_request(body: Fields) -> EmbedRequest:
    return EmbedRequest(
        **_shared(body),
        dimensions=body.integer("dimensions"),
        prompt_name=body.string("prompt_name"),
        add_special_tokens=body.boolean("add_special_tokens"),
    )


def rerank_request(body: Fields) -> RerankRequest:
    return RerankRequest(
        **_shared(body),
        query=body.required_string("query"),
        top_n=body.integer("top_n"),
        instruction=body.string("instruction"),
    )


def classify_request(body: Fields) -> ClassifyRequest:
    return ClassifyRequest(**_shared(body), add_special_tokens=body.boolean("add_special_tokens"))


def as_classify_input(prompt: Prompt) -> ClassifyInput:
    return ClassifyInput(
        text=prompt.text if prompt.HasField("text") else None, token_ids=prompt.token_ids
    )


def _shared(body: Fields) -> dict[str, Any]:
    return {
        "model": body.string("model"),
        "truncate": body.boolean("truncate"),
        "max_tokens": body.integer("max_tokens"),
        "priority": body.integer("priority"),
        "cache_salt": body.string("cache_salt"),
    }
