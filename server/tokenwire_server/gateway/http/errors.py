"""What the APIs' errors share: their statuses and headers."""

import math

from tokenwire import errors


class NotFoundError(errors.TokenwireError):
    """No route, or no stored value, is at the place that was named."""


class SlowRequestError(errors.TokenwireError):
    """The request's body did not arrive in time."""


class MethodError(errors.TokenwireError):
    def __init__(self, allowed: tuple[str, ...]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"this route takes {self.allowed}")


class EncodingError(errors.TokenwireError):
    def __init__(self, encoding: str) -> None:
        super().__init__(
            f"the Content-Encoding {encoding[:80]!r} is not supported; "
            "send the body plain, or compressed once with gzip or zstd"
        )


_STATUSES: dict[type[errors.TokenwireError], int] = {
    errors.InvalidRequestError: 400,
    errors.ContextLengthError: 400,
    errors.UnsupportedError: 400,
    errors.AuthenticationError: 401,
    errors.ModelNotFoundError: 404,
    NotFoundError: 404,
    MethodError: 405,
    SlowRequestError: 408,
    errors.AbortedError: 409,
    errors.TooLargeError: 413,
    EncodingError: 415,
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}


def status_of(error: errors.TokenwireError) -> int:
    return _STATUSES.get(type(error), 500)


def headers_of(error: errors.TokenwireError) -> list[tuple[bytes, bytes]]:
    status = status_of(error)
    headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []
    if isinstance(error, MethodError):
        headers.append((b"allow", error.allowed.encode()))
    if isinstance(error, EncodingError):
        headers.append((b"accept-encoding", b"gzip, zstd"))
    if status == 408:
        headers.append((b"connection", b"close"))
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
    return headers
