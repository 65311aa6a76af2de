"""uvicorn's HTTP protocol, with the deadlines and bounds that it lacks, and an outlet for streams.

uvicorn parses whatever arrives, and keeps it. Here the bytes are fed to its parser one request at a
time, and those that belong to no call yet are counted, as they may come from a caller with no key.
"""

import asyncio
import resource
import socket
import sys
from contextlib import suppress
from typing import Any

import httptools
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT, FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenwire_server.gateway.http.exchange import IS_ONE_TOO_MANY
from tokenwire_server.gateway.http.outlet import OUTLET, Outlet
from tokenwire_server.pacing import pacer

MAX_HEAD_BYTES = 1 << 20
MAX_UNCLAIMED_BYTES = 32 << 20
_HEADER_BYTES = 128  # What Python needs for a header, besides its text.
_END_OF_HEAD = b"\r\n\r\n"
_LEAST_OF_A_BODY, _MOST_AT_ONCE = 512, 16 << 10
_SHORT_CALL = 8 << 10
_UNSENT_IN_KERNEL = 32 << 10


class Connections:
    """What the connections of one server share."""

    def __init__(self, client_timeout: float) -> None:
        self.client_timeout = client_timeout
        self.unflushed: list[Outlet] = []
        self._unclaimed: dict[asyncio.Transport, int] = {}
        self._total = 0
        files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.most = files - min(files // 3, 2048) if files > 0 else sys.maxsize
        """Each is an open file. With none left, new connections would be dropped unanswered."""

    def note_unclaimed(self, transport: asyncio.Transport, size: int) -> None:
        """Takes a connection's bytes that are in no call: unfinished headers, or later requests.

        Past the limit, the connections that have had such bytes for longest are closed.
        """
        self._total += size - self._unclaimed.get(transport, 0)
        if size:
            self._unclaimed[transport] = size
        else:
            self._unclaimed.pop(transport, None)
        while self._total > MAX_UNCLAIMED_BYTES:
            self._total -= self._unclaimed.pop(oldest := next(iter(self._unclaimed)))
            oldest.abort()


class _Flow(FlowControl):
    is_full = False

    def resume_reading(self) -> None:
        """uvicorn calls it whenever a request is read from, also if later ones are waiting."""
        if not self.is_full:
            super().resume_reading()


class Protocol(HttpToolsProtocol):
    flow: _Flow

    def __init__(self, shared: Connections, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._shared = shared
        self._unparsed = bytearray()
        self._header_bytes = 0
        """Of the head, or the trailers, that the parser is in the middle of."""
        self._is_in_body = False
        self._may_keep_alive = False
        self._unanswered: list[RequestResponseCycle] = []
        self._head_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.flow = _Flow(transport)
        # With megabytes in the kernel's buffer, a slow reader would look like one that has stopped.
        self._limit_unsent(_UNSENT_IN_KERNEL)
        self._await_head()

    def data_received(self, data: bytes) -> None:
        self._unparsed += data
        # Thousands of short calls can arrive in one pass of the loop, and would hold up a probe.
        if len(self._unparsed) == len(data) <= _SHORT_CALL and data.startswith(b"POST"):
            pacer().in_turn(self._parse)
        else:
            self._parse()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._unanswered = [cycle for cycle in self._unanswered if not cycle.response_complete]
        if self._unparsed:
            self._parse()

    def _parse(self) -> None:
        """Stops at a request that has to wait for the response to an earlier one."""
        self._unset_keepalive_if_required()
        unparsed = self._unparsed
        while unparsed and not self.pipeline and not self.transport.is_closing():
            found = unparsed.find(_END_OF_HEAD, self._is_in_body * _LEAST_OF_A_BODY, _MOST_AT_ONCE)
            piece = unparsed[: _MOST_AT_ONCE if found < 0 else found + len(_END_OF_HEAD)]
            del unparsed[: len(piece)]
            self._feed(piece)
        if self.transport.is_closing():
            return
        self.flow.is_full = len(unparsed) > HIGH_WATER_LIMIT
        if self.flow.is_full:
            self.flow.pause_reading()
        elif self.pipeline:
            self.flow.resume_reading()  # Only a read shows that the client has left.
        if self.cycle and self.cycle.response_complete:
            self._await_head()  # Also for the rest of a body that was refused.
        self._shared.note_unclaimed(self.transport, len(unparsed) + self._header_bytes)

    def _feed(self, piece: bytearray) -> None:
        self._header_bytes += len(piece)
        try:
            self.parser.feed_data(piece)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(piece[upgrade.args[0] :])
        except httptools.HttpParserError:
            self.send_400_response("The request is not valid HTTP/1.1.")
        else:
            if self._header_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The headers have over {MAX_HEAD_BYTES} bytes.")

    def _decline_upgrade(self, rest: bytearray) -> None:
        """The parser skips the body of a request with `Upgrade`, so it gets it again without."""
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":
            self.send_400_response("This server is not a proxy.")
            return
        lines = [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        head = b"\r\n".join([b"%b %b HTTP/%b" % (method, self.url, version), *lines])
        self._unparsed[:0] = head + _END_OF_HEAD + rest
        self._header_bytes = 0
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn does.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += _HEADER_BYTES
        if not self._is_in_body:  # Nothing reads trailers.
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._header_bytes, self._is_in_body = 0, True
        self._stop_head_timer()
        super().on_headers_complete()
        self._unanswered.append(cycle := self.cycle)
        self.scope[OUTLET] = Outlet(cycle, self._shared.unflushed)  # type: ignore[literal-required]
        # If it is refused first, a client that asked whether to send its body may or may not do so.
        self._may_keep_alive = cycle.keep_alive and self.expect_100_continue
        cycle.keep_alive &= not self.expect_100_continue
        if len(self.connections) > self._shared.most:
            self.scope[IS_ONE_TOO_MANY] = True  # type: ignore[literal-required]
            cycle.keep_alive = self._may_keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._may_keep_alive:
            self.cycle.keep_alive, self._may_keep_alive = True, False
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_in_body:
            self._header_bytes, self._is_in_body = 0, False
            super().on_message_complete()

    def pause_writing(self) -> None:
        """A stream is cut off after one timeout. Its reader has another to learn why."""
        super().pause_writing()
        seconds = 2 * self._shared.client_timeout
        self._write_timer = self.loop.call_later(seconds, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def shutdown(self) -> None:
        self._limit_unsent(0)  # The kernel goes on sending a reply's end after the process exits.
        super().shutdown()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for cycle in self._unanswered:  # uvicorn tells only the last.
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered.clear()
        self._unparsed.clear()
        self.headers = self.scope = None  # type: ignore[assignment]
        self._shared.note_unclaimed(self.transport, 0)
        self._unset_keepalive_if_required()
        self._stop_head_timer()
        if self._write_timer:
            self._write_timer.cancel()

    def _limit_unsent(self, size: int) -> None:
        """0 is no limit."""
        with suppress(OSError):  # The client may have left already.
            if connection := self.transport.get_extra_info("socket"):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, size)

    def _await_head(self) -> None:
        if not self._head_timer:
            seconds = self._shared.client_timeout
            self._head_timer = self.loop.call_later(seconds, self.transport.close)

    def _stop_head_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
        self._head_timer = None
