"""What the RPCs that take a plain text share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tokenwire.errors import InvalidRequestError
from tokenwire.v1 import tokenizer_pb2 as pb
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.tokenizers.base import Tokenizer


class EncodeOptions(NamedTuple):
    add_special: bool
    parse_special: bool

    @classmethod
    def of(
        cls, request: pb.TokenizeRequest | CompletionRequest, tokenizer: Tokenizer
    ) -> "EncodeOptions":
        parse_is_set = request.HasField("parse_special_tokens")
        return cls(
            request.add_special_tokens or not request.HasField("add_special_tokens"),
            request.parse_special_tokens if parse_is_set else tokenizer.parses_special_tokens,
        )


@contextmanager
def blamed_on(field: str) -> Iterator[None]:
    """Names the request's field in a tokenizer's error, which the tokenizer cannot know."""
    try:
        yield
    except InvalidRequestError as error:
        error.field = error.field or field
        raise
