"""What an HTTP API gives the gateway."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple

from tokenwire.errors import TokenwireError
from tokenwire_server.gateway.http.exchange import Exchange


class Route(NamedTuple):
    handle: Callable[[Exchange], Coroutine[Any, Any, None]]
    send_error: Callable[[Exchange, TokenwireError], Awaitable[None]]
    """Writes an error in the shape that the route's API defines."""
    methods: tuple[str, ...] = ("GET",)
    has_body: bool = False
    needs_key: bool = True
    needs_admin_key: bool = False
    keyless_as: str = ""
    """The name by which --keyless opens the route."""
    takes_form: bool = False
    """Its body is multipart/form-data, and not JSON."""
    generates: bool = False
    """So it can be the decode half of a split request."""


Routes = dict[str, Route]
"""Routes by path. A path that ends with a slash also takes every path below it."""
