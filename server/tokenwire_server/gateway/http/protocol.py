"""uvicorn's HTTP protocol, with the deadlines that it lacks, and an outlet for streams."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tokenwire_server.gateway.http.outlet import OUTLET, Outlet

MAX_HEAD_BYTES = 1 << 20


def with_deadlines(client_timeout: float) -> type[asyncio.Protocol]:
    unflushed: list[Outlet] = []

    class Protocol(HttpToolsProtocol):
        _head_timer: asyncio.TimerHandle | None = None
        _write_timer: asyncio.TimerHandle | None = None
        _head_bytes: int | None = None
        """Set only between the start of a request and the end of its headers."""

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._outlet = Outlet(transport, self.flow, unflushed)
            self._await_head()

        def data_received(self, data: bytes) -> None:
            super().data_received(data)
            if self.cycle and self.cycle.response_complete:
                self._await_head()  # Also for the rest of a body that was refused.
            if self._head_bytes is not None:
                self._head_bytes += len(data)
                if self._head_bytes > MAX_HEAD_BYTES:
                    self.send_400_response(f"The headers have over {MAX_HEAD_BYTES} bytes.")

        def on_message_begin(self) -> None:
            super().on_message_begin()
            self.scope[OUTLET] = self._outlet  # type: ignore[literal-required]
            self._head_bytes = 0

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            self._stop_head_timer()
            super().on_headers_complete()

        def pause_writing(self) -> None:
            """A stream is cut off after one timeout. Its reader has another to learn why."""
            super().pause_writing()
            self._write_timer = self.loop.call_later(2 * client_timeout, self.transport.abort)

        def resume_writing(self) -> None:
            super().resume_writing()
            if self._write_timer:
                self._write_timer.cancel()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_head_timer()
            if self._write_timer:
                self._write_timer.cancel()

        def _await_head(self) -> None:
            if not self._head_timer:
                self._head_timer = self.loop.call_later(client_timeout, self.transport.close)

        def _stop_head_timer(self) -> None:
            if self._head_timer:
                self._head_timer.cancel()
            self._head_timer = None

    return Protocol
