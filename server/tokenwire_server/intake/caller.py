"""Who is calling."""

import re
import secrets
from dataclasses import dataclass, field

from tokenwire_server.intake.memory.leases import CallMemory

_SAFE_ID = re.compile(r"[\w.:/=+-]{1,128}", re.ASCII)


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

    def for_call(self, request_id: str, traceparent: str, memory: CallMemory) -> "Caller":
        """The caller of one of the calls that this caller's stream carries."""
        trace = traceparent or self.traceparent
        return Caller(self.authorization, request_id_for(request_id), trace, memory)
