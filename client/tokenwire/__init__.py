"""The Python client of Tokenwire, a gRPC inference service."""

from tokenwire._async_client import AsyncClient
from tokenwire._client import Client
from tokenwire._replies import ChatReply, CompletionReply, ParsedReply
from tokenwire._streams import AsyncStream, Stream
from tokenwire.errors import (
    AuthenticationError,
    ContextLengthError,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    ModelNotFoundError,
    OverloadedError,
    ParseError,
    TokenwireError,
    TooLargeError,
    UnavailableError,
    UnsupportedError,
)

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatReply",
    "Client",
    "CompletionReply",
    "ContextLengthError",
    "DeadlineExceededError",
    "InternalError",
    "InvalidRequestError",
    "ModelNotFoundError",
    "OverloadedError",
    "ParseError",
    "ParsedReply",
    "Stream",
    "TokenwireError",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
]
