"""Who is calling."""

import re
import secrets
from collections.abc import Callable

from google.protobuf.message import Message

from tokenwire.errors import TokenwireError
from tokenwire_server.chat.events import Piece
from tokenwire_server.intake.budget import UNLIMITED, Budget, Reservation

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
