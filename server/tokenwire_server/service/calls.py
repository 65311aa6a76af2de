"""Who is calling, and the record of one call: its metrics, its span and its log line."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any

from google.protobuf.message import Message

from tokenwire.errors import InternalError, InvalidRequestError, TokenwireError
from tokenwire.wire.status import code_of
from tokenwire_server.chat.events import Piece
from tokenwire_server.service.memory import UNLIMITED, Budget, Reservation
from tokenwire_server.telemetry.logs import log_call
from tokenwire_server.telemetry.metrics import Metrics
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_SAFE_LABEL = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


class Caller:
    """What a transport knows about a call, from its headers or metadata."""

    __slots__ = (
        "authorization",
        "cut_off",
        "keeps_reply",
        "memory",
        "request_id",
        "request_size",
        "send_piece",
        "traceparent",
    )

    def __init__(
        self,
        authorization: str | None = None,
        request_id: str | None = None,
        traceparent: str | None = None,
        budget: Budget = UNLIMITED,
    ) -> None:
        self.authorization = authorization
        # The id goes into logs and headers, so one that could forge a line there is replaced.
        is_safe = request_id and _SAFE_LABEL.fullmatch(request_id)
        self.request_id = request_id if request_id and is_safe else secrets.token_hex(8)
        self.traceparent = traceparent
        self.memory = Reservation(budget)
        self.request_size: int | None = None
        """The bytes of the latest request, if it arrived as a protobuf message."""
        self.keeps_reply = False
        """Whether the whole reply stays in memory until it is sent."""
        self.cut_off: TokenwireError | None = None
        """Why the service cancelled the transport's task, which should now send this error."""
        self.send_piece: Callable[[int, Piece], bool] | None = None
        """A transport's shortcut for a stream's commonest chunks, which spares it a task switch.

        It is called while the transport waits for the next chunk, with a choice's index and all
        that is new in it. If it returns False, it has done nothing, and a chunk is made as usual.
        """

    def size_of(self, request: Message) -> int:
        """Protobuf measures a message by serialising it, which for a large one stalls the loop."""
        return request.ByteSize() if self.request_size is None else self.request_size


class OpenCall:
    """Leaving it records the outcome, and hides the details of an unexpected error."""

    def __init__(
        self,
        method: str,
        caller: Caller,
        registry: set["OpenCall"],
        metrics: Metrics,
        tracer: Tracer | None,
    ) -> None:
        self.started = time.monotonic()
        self.caller = caller
        self.fields: dict[str, Any] = {"method": method, "request_id": caller.request_id}
        self.waiting: asyncio.Task[Any] | None = None
        """The call's task, while it waits for the engine."""
        self.generates = False
        self.failure: TokenwireError | None = None
        self._registry = registry
        self._metrics = metrics
        self._span = tracer.start(f"tokenwire.v1/{method}", caller.traceparent) if tracer else None

    def interrupt(self, failure: TokenwireError) -> None:
        """Makes a generating call fail, now or as soon as its reader takes the last chunk."""
        if self.failure is None:
            self.failure = failure
            if self.waiting:
                self.waiting.cancel()

    def __enter__(self) -> "OpenCall":
        self._registry.add(self)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._registry.discard(self)
        instead = self._replacement(error) if error else None
        self._record(instead or self.caller.cut_off or error)
        if instead:
            raise instead from None

    def _replacement(self, error: BaseException) -> TokenwireError | None:
        if isinstance(error, asyncio.CancelledError):
            only_interrupted = self.failure and self.waiting and not self.waiting.uncancel()
            return self.failure if only_interrupted else None
        if isinstance(error, TokenwireError) or not isinstance(error, Exception):
            return None
        return self.public(error)

    def public(self, error: BaseException) -> TokenwireError:
        """The error as the caller may see it. An unexpected one goes to the log."""
        if isinstance(error, TokenwireError):
            return error
        log.error("Unexpected failure", exc_info=error, extra={"fields": self.fields})
        return InternalError(f"internal error; see request {self.fields['request_id']} in the log")

    def _record(self, error: BaseException | None) -> None:
        seconds, fields = time.monotonic() - self.started, self.fields
        if isinstance(error, TokenwireError):
            fields |= {"status": code_of(error).name, "reason": error.reason}
        else:
            fields["status"] = "CANCELLED" if error else "OK"
        self._metrics.calls[fields["method"], fields["status"]] += 1
        self._metrics.duration[fields["method"]].observe(seconds)
        if self._span:
            failed = isinstance(error, TokenwireError) and not isinstance(
                error, InvalidRequestError
            )
            self._span.end({f"tokenwire.{key}": value for key, value in fields.items()}, failed)
        fields["ms"] = round(seconds * 1000, 1)
        log_call(fields)
