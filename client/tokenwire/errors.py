"""What can go wrong in a call. The server raises these, and the client raises them again."""

from collections.abc import Mapping
from typing import ClassVar

__all__ = [
    "AbortedError",
    "AuthenticationError",
    "ContextLengthError",
    "DeadlineExceededError",
    "InternalError",
    "InvalidRequestError",
    "ModelNotFoundError",
    "OverloadedError",
    "ParseError",
    "TokenwireError",
    "TooLargeError",
    "UnavailableError",
    "UnsupportedError",
]

# gRPC carries errors in trailers, which clients cap at a few kilobytes.
_MAX_PROBLEM_BYTES = 800
_MAX_FIELD_BYTES = 200


def _cut(text: str, limit: int) -> str:
    data = text[: limit + 1].encode(errors="backslashreplace")
    return data[:limit].decode(errors="ignore") + ("..." if len(data) > limit else "")


class TokenwireError(Exception):
    """The root of all errors.

    Attributes:
        problem: What is wrong, for people to read.
        field: The request field at fault, such as "messages[2].role". Empty if there is none.
        numbers: The figures that `problem` mentions, by name.
        retry_after: Seconds to wait before trying again, if the server said.
    """

    reason: ClassVar[str] = "UNKNOWN"
    """A stable name for the kind of error, as sent in `google.rpc.ErrorInfo`."""

    def __init__(
        self,
        problem: str,
        *,
        field: str = "",
        numbers: Mapping[str, int] | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(problem)
        self.problem = _cut(problem, _MAX_PROBLEM_BYTES)
        self.field = _cut(field, _MAX_FIELD_BYTES)
        self.numbers = dict(numbers or {})
        self.retry_after = retry_after

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}" if self.field else self.problem


class InvalidRequestError(TokenwireError):
    """The request is wrong, and would fail again."""

    reason = "INVALID_REQUEST"


class ContextLengthError(InvalidRequestError):
    """The prompt, or the prompt plus `max_tokens`, does not fit the model's context."""

    reason = "CONTEXT_LENGTH_EXCEEDED"


class TooLargeError(InvalidRequestError):
    """The request has more bytes than the server accepts."""

    reason = "TOO_LARGE"


class UnsupportedError(InvalidRequestError):
    """The request asks for something that this server or model cannot do."""

    reason = "UNSUPPORTED"


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that this server does not serve."""

    reason = "MODEL_NOT_FOUND"


class AuthenticationError(TokenwireError):
    """The API key is missing or wrong."""

    reason = "UNAUTHENTICATED"


class OverloadedError(TokenwireError):
    """The server's queue is full. Try again after `retry_after` seconds."""

    reason = "OVERLOADED"


class UnavailableError(TokenwireError):
    """The server is unreachable, starting or stopping, or its engine has failed."""

    reason = "UNAVAILABLE"


class AbortedError(TokenwireError):
    """The server ended a running call on purpose. The client does not try it again."""

    reason = "ABORTED"


class DeadlineExceededError(TokenwireError):
    """The call did not finish within its timeout."""

    reason = "DEADLINE_EXCEEDED"


class InternalError(TokenwireError):
    """The server or its engine failed on this request."""

    reason = "INTERNAL"


class ParseError(TokenwireError):
    """A reply could not be read as the requested type, usually because it was cut off."""

    reason = "UNPARSABLE_REPLY"
