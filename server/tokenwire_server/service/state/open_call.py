"""The record of one open call: its metrics, its span and its log line."""

import logging
import time
from typing import Any

from tokenwire.errors import InternalError, InvalidRequestError, TokenwireError
from tokenwire.wire.status import code_of
from tokenwire_server.intake.caller import Caller
from tokenwire_server.service.state.interruption import Interruptible
from tokenwire_server.telemetry.logs import log_call
from tokenwire_server.telemetry.metrics import Metrics
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


class OpenCall:
    """Leaving it records the outcome, and hides the details of an unexpected error."""

    def __init__(
        self,
        method: str,
        caller: Caller,
        team: str,
        registry: set["OpenCall"],
        metrics: Metrics,
        tracer: Tracer | None,
    ) -> None:
        self.started = time.monotonic()
        self.caller = caller
        self.fields: dict[str, Any] = {"method": method, "request_id": caller.request_id}
        if team:
            self.fields["team"] = team
        self.queue_wait = Interruptible()
        """The call is in this block from its place in the queue until its jobs are made."""
        self.engine_wait = Interruptible()
        """The call is in this block while it waits for the engine."""
        self.uses_engine = False
        self._registry = registry
        self._metrics = metrics
        self._span = tracer.start(f"tokenwire.v1/{method}", caller.traceparent) if tracer else None

    def __enter__(self) -> "OpenCall":
        self._registry.add(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._registry.discard(self)
        if isinstance(error, Exception) and not isinstance(error, TokenwireError):
            self._record(shown := self.public(error))
            raise shown from None
        self._record(error)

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
        self._metrics.ended_calls.local += 1
        if team := fields.get("team"):
            self._metrics.team_calls[team, fields["status"]] += 1
            for kind in ("prompt", "completion"):
                self._metrics.team_tokens[team, kind] += fields.get(f"{kind}_tokens", 0)
        self._metrics.duration[fields["method"]].observe(seconds)
        if self._span:
            failed = isinstance(error, TokenwireError) and not isinstance(
                error, InvalidRequestError
            )
            self._span.end({f"tokenwire.{key}": value for key, value in fields.items()}, failed)
        fields["ms"] = round(seconds * 1000, 1)
        log_call(fields)
