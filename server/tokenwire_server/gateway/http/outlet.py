"""The way from a stream's events to its socket. It takes bytes without a switch of tasks."""

import asyncio
import weakref

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

OUTLET = "tokenwire.outlet"
"""The key under which the HTTP protocol puts a request's outlet in its scope."""


class Outlet:
    """Adds to a body whose headers are sent."""

    def __init__(self, cycle: RequestResponseCycle, unflushed: list["Outlet"]) -> None:
        """`unflushed` is shared by all the outlets of a server."""
        self._cycle = weakref.proxy(cycle)  # It has the scope, and garbage is collected rarely.
        self._transport = cycle.transport
        self._flow = cycle.flow
        self._is_chunked = cycle.scope["http_version"] != "1.0"
        self._unflushed = unflushed
        self._held = b""

    @property
    def is_blocked(self) -> bool:
        """Whether the client is behind with its reading."""
        return self._flow.write_paused

    async def until_unblocked(self) -> None:
        await self._flow.drain()

    def begin(self) -> None:
        """Call it before the headers are sent. In HTTP/1.0, a stream ends with its connection."""
        if not self._is_chunked:
            self._cycle.chunked_encoding = False

    def write(self, data: bytes) -> None:
        """A step's events are all made before any is sent, which keeps the CPU's caches warm."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._unflushed.append(self)
        self._held += data

    def end_with(self, data: bytes) -> bytes:
        """Returns the rest of the body, which must be sent through ASGI."""
        rest, self._held = self._held + data, b""
        if not self._is_chunked:
            self._cycle.expected_content_length = len(rest)
        return rest

    def _flush_all(self) -> None:
        outlets = self._unflushed.copy()
        self._unflushed.clear()
        for outlet in outlets:
            data, outlet._held = outlet._held, b""
            if data and not outlet._transport.is_closing():
                framed = b"%x\r\n%b\r\n" % (len(data), data) if outlet._is_chunked else data
                outlet._transport.write(framed)
