"""The Python client of Tokenwire, a gRPC inference service."""

from tokenwire._admin import Admin, AsyncAdmin
from tokenwire._async_client import AsyncClient
from tokenwire._chunks import ChatChunk, CompletionChunk
from tokenwire._client import Client
from tokenwire._replies import (
    ChatReply,
    ClassifyReply,
    CompletionReply,
    EmbedReply,
    ParsedReply,
    RerankReply,
)
from tokenwire._streams import AsyncStream, Stream
from tokenwire.errors import (
    AbortedError,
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
from tokenwire.options import History, MessageDict

__all__ = [
    "AbortedError",
    "Admin",
    "AsyncAdmin",
    "AsyncClient",
    "AsyncStream",
    "AuthenticationError",
    "ChatChunk",
    "ChatReply",
    "ClassifyReply",
    "Client",
    "CompletionChunk",
    "CompletionReply",
    "ContextLengthError",
    "DeadlineExceededError",
    "EmbedReply",
    "History",
    "InternalError",
    "InvalidRequestError",
    "MessageDict",
    "ModelNotFoundError",
    "OverloadedError",
    "ParseError",
    "ParsedReply",
    "RerankReply",
    "Stream",
    "TokenwireError",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
]
