"""Values that both ends of a call must agree on."""

from typing import Literal

from tokenwire.v1 import generation_pb2

MAX_REQUEST_BYTES = 32 << 20
SHARED_MESSAGE_BYTES = 1 << 20
"""The most that several calls put in one message. By default, gRPC's clients refuse 4 MiB."""

FinishName = Literal["stop", "length", "tool_calls"]
FINISH_NAMES: dict[int, FinishName] = {
    generation_pb2.FINISH_REASON_STOP: "stop",
    generation_pb2.FINISH_REASON_LENGTH: "length",
    generation_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
SESSION_KEY = "x-session-id"
"""The header by which balancers keep a conversation on one replica."""
WORKER_KEY = "x-tokenwire-worker"
"""The trailer in which a health check says which of the server's workers has the connection."""
WORKER_COUNT_KEY = "x-tokenwire-workers"
"""The trailer in which it says how many workers there are."""
