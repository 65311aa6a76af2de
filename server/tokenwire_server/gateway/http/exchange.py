"""One HTTP request and its response, on bare ASGI."""

import asyncio
import base64
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from tokenwire.errors import TokenwireError
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.body import parse_body, receive_body
from tokenwire_server.gateway.http.compression import decoder_for
from tokenwire_server.gateway.http.errors import headers_of, status_of
from tokenwire_server.gateway.http.forms import parse_form
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.http.outlet import OUTLET, Outlet
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.pacing import pacer

IS_ONE_TOO_MANY = "tokenwire.is_one_too_many"
"""Set in a request's scope if the server can hardly open another connection."""
Headers = list[tuple[bytes, bytes]]
_Request = TypeVar("_Request")
# A body is translated on a thread if its values take more memory than this, or it is longer.
_MANY_VALUES, _LARGE_BODY = 2 << 20, 1 << 20
_LARGE_ADDITION = 256 << 10
_LARGE_REPLY, _HUGE_REPLY = 32 << 10, 1 << 20
# Encoding holds Python's lock, so more threads would be no faster, and would starve the event loop.
_REPLY_THREADS, _HUGE_REPLY_THREADS = ThreadPoolExecutor(1), ThreadPoolExecutor(2)
_LARGEST_WRITE = 64 << 10
_JSON = b"application/json"
_UNCACHED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: Budget, client_timeout: float
    ) -> None:
        self._client_timeout = client_timeout
        self._receive = receive
        self._send = send
        self.outlet: Outlet = scope[OUTLET]
        self._header_lines: Headers = scope["headers"]
        self._headers = dict(self._header_lines)
        self.caller = Caller.of(self._authorization(), self.header, CallMemory(budget))
        self.more_headers: Callable[[], Headers] = list
        """It is called when the response begins."""
        self.query: bytes = scope["query_string"]
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.status = 0
        self._is_stream = False
        """0 until the response has begun."""
        self.body = Fields({})
        self.size = self._values = 0
        self.name_in_body: Callable[[str], str] = str
        """Set once the body is translated, since the service names the proto request's fields."""
        self.ignored = Ignored()
        self.failure_events: Callable[[Json], bytes] | None = None
        """If set, makes the events that end a broken stream from the error's details."""
        self.confirm_uploader: Callable[[], Awaitable[None]] | None = None
        """If set, refuses a wrong key before a body that is still arriving takes any memory."""

    async def read_body(self, may_be_empty: bool = False) -> None:
        data = await self._receive_body()
        if data or not may_be_empty:
            self.body, self._values = await parse_body(data, self.caller.memory.request)

    async def read_form(self) -> None:
        data = await self._receive_body()
        await self.caller.memory.request.raise_to(costs.parsed_request(self.size))
        parse = partial(parse_form, self.header("content-type") or "", data)
        self.body = await self.translate(parse, self.size)

    async def _receive_body(self) -> bytearray:
        declared, lease = int(self.header("content-length") or 0), self.caller.memory.request
        # The header may come as several lines, which together are one list.
        encodings = (value for name, value in self._header_lines if name == b"content-encoding")
        decoder = decoder_for(b",".join(encodings).decode("latin-1"))
        data = await receive_body(
            self._receive, declared, decoder, lease, self._client_timeout, self.confirm_uploader
        )
        await pacer().turn()
        self.size = len(data)
        return data

    async def translate(self, work: Callable[[], _Request], size: int = 0) -> _Request:
        """Runs what translates the body, and `size` more bytes, to a proto request."""
        is_large = self.size > _LARGE_BODY or self._values > _MANY_VALUES or size > _LARGE_ADDITION
        return await asyncio.to_thread(work) if is_large else work()

    def note_ignored(self, fields: Iterable[str]) -> None:
        """Takes the fields of the proto request that the service did not apply."""
        for field in fields:
            self.ignored.add(self.name_in_body(field))

    async def until_disconnect(self, work: Coroutine[Any, Any, None]) -> None:
        """Cancels the work if the client goes away, and then raises ConnectionAbortedError."""
        # The work gets its own task, so that each token wakes it alone, not every caller above it.
        task = asyncio.create_task(work)
        watcher = asyncio.create_task(self._cancel_on_disconnect(task))
        try:
            await task
        except asyncio.CancelledError:
            if watcher.done():
                raise ConnectionAbortedError from None
            raise
        finally:
            watcher.cancel()
            del task, watcher  # Otherwise a traceback's reference cycle keeps the body in memory.

    async def _cancel_on_disconnect(self, task: asyncio.Task[None]) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        task.cancel()

    async def respond(
        self, status: int, body: bytes, content_type: bytes = _JSON, headers: Headers | None = None
    ) -> None:
        await self._begin(
            status, content_type, [(b"content-length", b"%d" % len(body)), *(headers or ())]
        )
        await self._write_rest(body)

    async def _write_rest(self, body: bytes) -> None:
        """In parts, so that the call stays open, with its memory, until the client takes them."""
        parts = range(0, len(body) or 1, _LARGEST_WRITE)
        for start in parts[:-1]:
            await self._write(body[start : start + _LARGEST_WRITE])
        await self._write(body[parts[-1] :], more=False)

    async def respond_json(self, data: object, status: int = 200) -> None:
        await self.respond(status, msgspec.json.encode(data))

    async def respond_with(self, write: Callable[[Any], object], response: Any) -> None:
        """Sends the JSON that `write` makes of a proto response."""
        if (size := response.ByteSize()) <= _LARGE_REPLY:
            await self.respond_json(write(response))
            return
        await self.caller.memory.only_reply().raise_to(0, wanted=size * costs.JSON_REPLY_BYTE)
        threads = _HUGE_REPLY_THREADS if size > _HUGE_REPLY else _REPLY_THREADS
        encoding = threads.submit(lambda: msgspec.json.encode(write(response)))
        await self.respond(200, await asyncio.wrap_future(encoding))

    async def begin_stream(self) -> None:
        self._is_stream = True
        self.outlet.begin()
        await self._begin(200, b"text/event-stream; charset=utf-8", _UNCACHED)

    def add_to_stream(self, events: bytes) -> None:
        self.outlet.write(events if events.isascii() else _on_one_line(events))

    async def end_stream(self, events: bytes) -> None:
        await self._write_rest(self.outlet.end_with(_on_one_line(events)))

    async def fail(self, error: TokenwireError, body: bytes, events: bytes) -> None:
        """Sends `body`, or in the middle of a stream `events`, which must not say it finished.

        Nothing can be added to any other reply that has begun. Its length shows if it was cut.
        """
        if not self.status:
            await self.respond(status_of(error), body, headers=headers_of(error))
            return
        self.status = status_of(error)
        if self._is_stream:
            await self.end_stream(events)

    async def _write(self, body: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _begin(self, status: int, content_type: bytes, more: Headers) -> None:
        self.status = status
        headers = [
            (b"content-type", content_type),
            (b"x-request-id", self.caller.request_id.encode()),
        ]
        headers += self.more_headers()
        if self.ignored:
            headers.append(self.ignored.header())
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + more}
        )

    def header(self, name: str) -> str | None:
        value = self._headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    def _authorization(self) -> str | None:
        """A key may also be Anthropic's header, or the password of a URL."""
        given = self.header("authorization")
        key = None if given else self.header("x-api-key")
        if given and given[:6].lower() == "basic ":
            with suppress(ValueError):
                key = base64.b64decode(given[6:]).partition(b":")[2].decode("latin-1")
        return f"Bearer {key}" if key else given


def _on_one_line(events: bytes) -> bytes:
    """Escapes what JSON allows in a string, but some readers take for the end of a line."""
    for character in "\u0085\u2028\u2029":
        events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events
