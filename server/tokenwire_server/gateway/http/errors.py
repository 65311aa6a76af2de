"""What the APIs' errors share: their statuses and headers."""

import math
from typing import TYPE_CHECKING

from tokenwire import errors

if TYPE_CHECKING:
    from tokenwire_server.gateway.http.exchange import Exchange


class NotFoundError(errors.TokenwireError):
    """No route, or no stored value, is at the place that was named."""


class SlowRequestError(errors.TokenwireError):
    """The request's body did not arrive in time."""


class MethodError(errors.TokenwireError):
    def __init__(self, allowed: tuple[str, ...]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"this route takes {self.allowed}")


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
    errors.OverloadedError: 429,
    errors.UnavailableError: 503,
    errors.DeadlineExceededError: 504,
}


def status_of(error: errors.TokenwireError) -> int:
    return _STATUSES.get(type(error), 500)


async def send(
    exchange: "Exchange", error: errors.TokenwireError, body: bytes, event: bytes
) -> None:
    """Sends `body`, or in the middle of a stream `event`, after which nothing says it finished."""
    status = status_of(error)
    if exchange.status:
        exchange.status = status
        await exchange.end_stream(event)
        return
    headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []
    if isinstance(error, MethodError):
        headers.append((b"allow", error.allowed.encode()))
    if status == 408:
        headers.append((b"connection", b"close"))
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
    await exchange.respond(status, body, headers=headers)
