"""One HTTP request and its response, on bare ASGI."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Protocol, TypeVar

import msgspec
from starlette.types import Receive, Scope, Send

from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire.v1.completion_pb2 import CompletionChunk
from tokenwire.wire.fields import Fields
from tokenwire_server.chat.events import Piece
from tokenwire_server.gateway.http.body import parse_body, receive_body
from tokenwire_server.gateway.http.ignored import Ignored
from tokenwire_server.intake.budget import Budget
from tokenwire_server.intake.caller import Caller

Json = dict[str, Any]
Headers = list[tuple[bytes, bytes]]
_Chunk = TypeVar("_Chunk", ChatChunk, CompletionChunk)
_Request = TypeVar("_Request")
KEEP_ALIVE_SECONDS = 10.0
# A body is translated on a thread if its values take more memory than this, or it is longer.
_MANY_VALUES, _LARGE_BODY = 2 << 20, 1 << 20
_LARGE_ADDITION = 256 << 10
_LARGE_REPLY = 32 << 10
_REPLY_TO_MEMORY = 12  # From the bytes of a proto response to those of it and its JSON together.
_LARGEST_WRITE = 1 << 20
_ITEMS_AT_ONCE = 256
_JSON = b"application/json"
_UNCACHED = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


OUTLET = "tokenwire.outlet"
"""The key under which the HTTP server may put an Outlet in a request's scope."""
PieceWriter = Callable[[int, Piece], bytes | None]
"""Makes the event for a piece of a choice. None if it needs a whole chunk to do that."""


class Outlet(Protocol):
    """Adds to a streamed body that has begun, without waiting."""

    def is_clear(self) -> bool:
        """False while the client is behind, or gone."""

    def write(self, body: bytes) -> None: ...

    def flush(self) -> None:
        """What was written is sent in the loop's next pass anyway. Call this to go after it."""


class Exchange:
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, budget: Budget, client_timeout: float
    ) -> None:
        self._client_timeout = client_timeout
        self._receive = receive
        self._send = send
        self._outlet: Outlet | None = scope.get(OUTLET)
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        key = self.header(b"x-api-key")
        self.caller = Caller(
            self.header(b"authorization") or (key and f"Bearer {key}"),
            self.header(b"x-request-id"),
            self.header(b"traceparent"),
            budget,
        )
        self.query: bytes = scope["query_string"]
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.status = 0
        """0 until the response has begun."""
        self.body = Fields({})
        self.size = self._values = 0
        self.name_in_body: Callable[[str], str] = str
        """Set once the body is translated, since the service names the proto request's fields."""
        self.ignored = Ignored()
        self.failure_events: Callable[[Json], bytes] | None = None
        """If set, makes the events that end a broken stream from the error's details."""
        self._last_events = b""
        self._is_quiet = True
        self._reminder: asyncio.TimerHandle | asyncio.Task[None] | None = None

    async def read_body(self, may_be_empty: bool = False) -> None:
        declared, memory = int(self.header(b"content-length") or 0), self.caller.memory
        data = await receive_body(self._receive, declared, memory, self._client_timeout)
        self.size = len(data)
        if data or not may_be_empty:
            self.body, self._values = await parse_body(data, memory)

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
        # In parts, so that the call keeps its memory reserved until the client has taken them.
        parts = range(0, len(body) or 1, _LARGEST_WRITE)
        for start in parts[:-1]:
            await self._write(body[start : start + _LARGEST_WRITE])
        await self._end(body[parts[-1] :])

    async def respond_json(self, data: object, status: int = 200) -> None:
        await self.respond(status, msgspec.json.encode(data))

    async def respond_with(self, write: Callable[[Any], object], response: Any) -> None:
        """Sends the JSON that `write` makes of a proto response."""
        if (size := response.ByteSize()) <= _LARGE_REPLY:
            await self.respond_json(write(response))
            return
        memory = self.caller.memory
        await memory.raise_to(min(size * _REPLY_TO_MEMORY, memory.budget.largest))
        await self.respond(
            200, await asyncio.to_thread(lambda: msgspec.json.encode(write(response)))
        )

    async def stream(
        self,
        chunks: AsyncGenerator[_Chunk, None],
        write: Callable[[_Chunk], bytes],
        write_piece: PieceWriter | None,
        scores_prompt: bool = False,
    ) -> None:
        """Sends each chunk's events. `end_stream` must follow.

        The headers wait for the first chunk, so that a refusal is still an HTTP error. Refusals
        are quick: if the wait is long, the headers go with the first keep-alive comment.
        """
        self._remind_later()
        is_first = True
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    if is_first:
                        is_first = False
                        await self._open_stream(
                            chunk.ignored if isinstance(chunk, ChatChunk) else ()
                        )
                        if write_piece and self._outlet:
                            send = partial(self._send_piece, self._outlet, write_piece)
                            self.caller.send_piece = send
                    if scores_prompt and chunk.prompt_logprobs:  # There may be millions.
                        await self._write(_on_one_line(await asyncio.to_thread(write, chunk)))
                    elif chunk.HasField("usage"):  # The stream ends next, so one write serves both.
                        self._last_events += write(chunk)
                    elif events := write(chunk):
                        self._is_quiet = False
                        await self._write(events if events.isascii() else _on_one_line(events))
        finally:
            assert self._reminder
            self._reminder.cancel()
            self._reminder = self.caller.send_piece = None

    def _send_piece(self, outlet: Outlet, write: PieceWriter, index: int, piece: Piece) -> bool:
        if not outlet.is_clear() or not (event := write(index, piece)):
            return False
        self._is_quiet = False
        outlet.write(event if event.isascii() else _on_one_line(event))
        return True

    async def collect(
        self, chunks: AsyncGenerator[ChatChunk, None], take: Callable[[ChatChunk], object]
    ) -> None:
        """Reads a stream without sending it, for a reply that is built by the same code."""
        self.caller.keeps_reply = True
        async with aclosing(chunks):
            async for chunk in chunks:
                self.note_ignored(chunk.ignored)
                take(chunk)

    async def end_stream(self, events: bytes) -> None:
        await self._end(_on_one_line(self._last_events + events))

    async def _open_stream(self, ignored: Sequence[str]) -> None:
        self.note_ignored(ignored)
        if not self.status:
            await self._begin(200, b"text/event-stream; charset=utf-8", _UNCACHED)
        elif ignored:
            await self._comment(b"%b: %b" % self.ignored.header())

    def _remind_later(self) -> None:
        self._reminder = asyncio.get_running_loop().call_later(KEEP_ALIVE_SECONDS, self._remind)

    def _remind(self) -> None:
        self._reminder = asyncio.create_task(self._keep_alive())

    async def _keep_alive(self) -> None:
        """Proxies and clients give up on a connection that stays silent."""
        if self._is_quiet:
            await self._open_stream(())
            await self._comment(b"keep-alive")
        self._is_quiet = True
        self._remind_later()

    async def _comment(self, text: bytes) -> None:
        await self._write(b": %b\n\n" % text)

    async def _write(self, body: bytes, more: bool = True) -> None:
        if self._outlet:
            self._outlet.flush()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _end(self, body: bytes) -> None:
        await self._write(body, more=False)

    async def _begin(self, status: int, content_type: bytes, more: Headers) -> None:
        self.status = status
        headers = [
            (b"content-type", content_type),
            (b"x-request-id", self.caller.request_id.encode()),
        ]
        if self.ignored:
            headers.append(self.ignored.header())
        await self._send(
            {"type": "http.response.start", "status": status, "headers": headers + more}
        )

    def header(self, name: bytes) -> str | None:
        value = self._headers.get(name)
        return None if value is None else value.decode("latin-1")


def json_array(items: Sequence[Any], convert: Callable[[Any], object] | None = None) -> msgspec.Raw:
    """Encodes a few items at a time, so that a long array is never all Python objects."""
    data = bytearray(b"[")
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        part = items[start : start + _ITEMS_AT_ONCE]
        data += (
            b"," * bool(start)
            + msgspec.json.encode([*map(convert, part)] if convert else part)[1:-1]
        )
    data += b"]"
    return msgspec.Raw(data)


def named_event(data: Json) -> bytes:
    """A server-sent event that has the name of its data's `type`."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), msgspec.json.encode(data))


def _on_one_line(events: bytes) -> bytes:
    """Escapes what JSON allows in a string, but some readers take for the end of a line."""
    for character in "\u0085\u2028\u2029":
        events = events.replace(character.encode(), b"\\u%04x" % ord(character))
    return events
