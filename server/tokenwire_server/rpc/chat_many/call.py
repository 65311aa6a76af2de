"""One call on a ChatMany stream, from its unparsed request to its last event."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tokenwire.errors import (
    DeadlineExceededError,
    InvalidRequestError,
    TokenwireError,
    UnavailableError,
)
from tokenwire.v1.chat_pb2 import CallError, ChatChunk, ChatEvent, ChatRequest
from tokenwire.wire.status import to_call_error
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.rpc.chat_many.writing import EventWriter
from tokenwire_server.rpc.receiving import parse
from tokenwire_server.service import Service
from tokenwire_server.service.reply_parts import ReplyPart, chat_chunk, with_events

CANCELLED = CallError(status="CANCELLED", reason="CANCELLED", problem="the caller cancelled it")
_LONGEST_TIMEOUT = 1e9  # Seconds. One that is longer is none.
_CHARACTER, _FRAMING = 4, 32  # Bytes, at most.


class Call:
    """It is also the sink of its own reply."""

    keeps_reply = False
    reads_every_usage = True

    def __init__(
        self,
        sent: Any,
        stream: Caller,
        service: Service,
        writer: EventWriter,
        on_end: Callable[["Call"], None],
    ) -> None:
        """`sent` is a ChatCall from `reading.split`. `on_end` follows the last event."""
        self.id: int = sent.id
        self.waits_when_full = not sent.fail_when_full
        self._data: bytes = sent.request
        self.size = len(self._data)
        self._is_whole = sent.whole_reply
        self._method = "Chat" if self._is_whole else "ChatStream"
        self._caller = stream.for_call(
            sent.request_id.decode("latin-1"),
            sent.traceparent[:200].decode("latin-1"),
            CallMemory(service.budget, self.waits_when_full),
        )
        self._may_go_elsewhere = True
        self._service = service
        self._writer = writer
        self._on_end: Callable[[Call], None] | None = on_end
        self._task: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None

    def limit_to(self, seconds: float) -> None:
        if not seconds >= 0:  # Also catches NaN.
            self.refuse(InvalidRequestError(f"must be 0 or more, not {seconds}", field="timeout"))
        elif seconds < _LONGEST_TIMEOUT:
            self._timer = asyncio.get_running_loop().call_later(seconds, self._expire, seconds)

    async def run(self) -> None:
        if not self._on_end:  # It has ended since its task was made.
            return
        self._task = asyncio.current_task()
        try:
            await self._generate()
        except TokenwireError as error:
            self._fail(error)
        finally:
            self._task = None

    def refuse(self, error: TokenwireError) -> None:
        """Ends a call that is not running."""
        self._count(error)
        self._fail(error)

    def cancel(self, error: CallError = CANCELLED) -> None:
        """As with a call of its own, the log says CANCELLED for a deadline too."""
        if self._task:
            self._task.cancel()
        else:
            self._count(asyncio.CancelledError())
        self._send_error(error)

    def try_write(self, part: ReplyPart[ChatChunk]) -> bool:
        if self._writer.is_behind:
            return False
        self._add(part)
        return True

    async def write(self, part: ReplyPart[ChatChunk]) -> None:
        await self._writer.until_below()
        self._add(part)

    async def _generate(self) -> None:
        service, caller, memory = self._service, self._caller, self._caller.memory
        with service.receiving(self._method, caller, needs_admin_key=False):
            if self.waits_when_full:
                await memory.request.raise_to(costs.parsed_request(self.size))
            request, self._data = await parse(ChatRequest, self._data, memory), b""
        self._may_go_elsewhere = not request.kv_transfer_params  # Its refusal frees that cache.
        if not self._is_whole:
            await service.chat_stream(request, caller, self)
            return
        response = await service.chat(request, caller)
        size = response.ByteSize()
        memory.only_reply().lower_to(size * costs.GRPC_REPLY_BYTE)
        event = self._writer.add(self.id, size)
        event.response.CopyFrom(response)
        self._end_with(event)

    def _add(self, part: ReplyPart[ChatChunk]) -> None:
        if not self._on_end:  # It was cancelled, and its task has yet to hear of that.
            return
        events = part.events
        if part.details is None and len(events) == 1 and (text := getattr(events[0], "text", "")):
            # Nearly every part is one piece of text, whose chunk is made in its place.
            with_events(self._writer.add(self.id, _CHARACTER * len(text) + _FRAMING).chunk, part)
            return
        chunk = chat_chunk(part)
        event = self._writer.add(self.id, chunk.ByteSize())
        event.chunk.CopyFrom(chunk)
        if chunk.HasField("usage"):
            self._end_with(event)

    def _expire(self, seconds: float) -> None:
        problem = f"the call did not finish within its timeout of {seconds:g} seconds"
        self.cancel(to_call_error(DeadlineExceededError(problem)))

    def _count(self, error: BaseException) -> None:
        """Gives a call that never reached the service its log line and its metrics."""
        with suppress(TokenwireError, asyncio.CancelledError):  # noqa: SIM117
            with self._service.receiving(self._method, self._caller, needs_admin_key=False):
                raise error

    def _fail(self, error: TokenwireError) -> None:
        sent = to_call_error(error)
        if isinstance(error, UnavailableError) and not self._service.lifecycle.takes_calls:
            sent.not_started = self._may_go_elsewhere and not self._caller.memory.has_begun_reply
        self._send_error(sent)

    def _send_error(self, error: CallError) -> None:
        if self._on_end:
            event = self._writer.add(self.id, error.ByteSize())
            event.error.CopyFrom(error)
            self._end_with(event)
            self._caller.memory.close()  # A reader that was cut off may never take the error.

    def _end_with(self, event: ChatEvent) -> None:
        event.is_last, event.request_id = True, self._caller.request_id
        self._writer.close_when_sent(self._caller.memory)
        if self._timer:
            self._timer.cancel()
        on_end, self._on_end, self._data = self._on_end, None, b""
        assert on_end
        on_end(self)
