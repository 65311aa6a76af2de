"""The way from a stream's events to its socket. It takes bytes without a switch of tasks."""

import asyncio

from uvicorn.protocols.http.flow_control import FlowControl

OUTLET = "tokenwire.outlet"
"""The key under which the HTTP protocol puts a connection's outlet in each request's scope."""


class Outlet:
    """Adds to a body whose headers are sent, in the chunked encoding that uvicorn chose for it."""

    def __init__(
        self, transport: asyncio.Transport, flow: FlowControl, unflushed: list["Outlet"]
    ) -> None:
        """`unflushed` is shared by all the outlets of a server."""
        self._transport = transport
        self._flow = flow
        self._unflushed = unflushed
        self._held = b""

    @property
    def is_blocked(self) -> bool:
        """Whether the client is behind with its reading."""
        return self._flow.write_paused

    async def until_unblocked(self) -> None:
        await self._flow.drain()

    def write(self, data: bytes) -> None:
        """A step's events are all made before any is sent, which keeps the CPU's caches warm."""
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self._flush_all)
        self._unflushed.append(self)
        self._held += data

    def take_unsent(self) -> bytes:
        held, self._held = self._held, b""
        return held

    def _flush_all(self) -> None:
        outlets = self._unflushed.copy()
        self._unflushed.clear()
        for outlet in outlets:
            if (data := outlet.take_unsent()) and not outlet._transport.is_closing():
                outlet._transport.write(b"%x\r\n%b\r\n" % (len(data), data))
