"""Who is calling, and what a router in front of the server has added to the call."""

import re
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tokenwire.errors import InvalidRequestError
from tokenwire.wire.constants import SESSION_KEY
from tokenwire_server.chat.job import Routing
from tokenwire_server.intake.memory.leases import CallMemory

_SAFE_ID = re.compile(r"[\w.:,/=+-]{1,256}", re.ASCII)
_RANK, _PRIORITY = "x-data-parallel-rank", "x-vllm-priority"
_LONGEST_SESSION_ID = 512
_INT32_MAX = (1 << 31) - 1


def request_id_for(given: str | None = None) -> str:
    """The id goes into logs and headers, so one that could forge a line there is replaced."""
    return given if given and _SAFE_ID.fullmatch(given) else secrets.token_hex(8)


@dataclass(frozen=True, slots=True)
class Caller:
    """What a transport knows about a call, from its headers or metadata."""

    authorization: str | None = None
    request_id: str = field(default_factory=request_id_for)
    traceparent: str | None = None
    memory: CallMemory = field(default_factory=CallMemory)
    routing_headers: Mapping[str, str] = field(default_factory=dict)
    """Those of the headers that vLLM's routers send, not yet checked."""
    on_generation: Callable[[], None] | None = None
    """If set, a backend calls it when it takes a request to generate."""

    @classmethod
    def of(
        cls, authorization: str | None, header: Callable[[str], str | None], memory: CallMemory
    ) -> "Caller":
        routing = {
            name: value for name in (SESSION_KEY, _RANK, _PRIORITY) if (value := header(name))
        }
        request_id = request_id_for(header("x-request-id"))
        return cls(authorization, request_id, header("traceparent"), memory, routing)

    def for_call(self, request_id: str, traceparent: str, memory: CallMemory) -> "Caller":
        """The caller of one of the calls that this caller's stream carries."""
        trace, routing = traceparent or self.traceparent, self.routing_headers
        return Caller(self.authorization, request_id_for(request_id), trace, memory, routing)

    def routing(self) -> Routing:
        if len(session := self.routing_headers.get(SESSION_KEY, "")) > _LONGEST_SESSION_ID:
            problem = f"has {len(session)} characters, and the limit is {_LONGEST_SESSION_ID}"
            raise InvalidRequestError(problem, field=SESSION_KEY)
        return Routing(session or None, self._number(_RANK, 0), self.request_id)

    def priority(self, in_request: int) -> int:
        """The header's wins, as in vLLM. It orders our own queue even if the engine has no use."""
        given = self._number(_PRIORITY, -_INT32_MAX)
        return in_request if given is None else given

    def _number(self, name: str, least: int) -> int | None:
        if (text := self.routing_headers.get(name)) is None:
            return None
        if not (re.fullmatch(r"[+-]?[0-9]{1,10}", text) and least <= int(text) <= _INT32_MAX):
            problem = f"must be an integer from {least} to {_INT32_MAX}, not {text[:40]!r}"
            raise InvalidRequestError(problem, field=name)
        return int(text)
