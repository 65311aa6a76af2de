"""The chunks of a stream, which name their finish reason as replies do."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from tokenwire.v1 import chat_pb2, completion_pb2
from tokenwire.v1.generation_pb2 import TokenLogprob, Usage
from tokenwire.wire.constants import FINISH_NAMES

_Proto = TypeVar("_Proto", chat_pb2.ChatChunk, completion_pb2.CompletionChunk)


class FinishReason(str):
    """The text "stop", "length" or "tool_calls", or an empty one while the choice goes on.

    It also equals the protos' constant for it, such as `FINISH_REASON_LENGTH`.
    """

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int):
            other = _REASONS.get(other, other)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


_REASONS = {number: FinishReason(name) for number, name in {0: "", **FINISH_NAMES}.items()}


class _Chunk(Generic[_Proto]):
    """It has every field and method of its proto message, which is `proto`."""

    __slots__ = ("proto",)

    def __init__(self, proto: _Proto) -> None:
        self.proto: _Proto = proto

    @property
    def index(self) -> int:
        return self.proto.index

    @property
    def text(self) -> str:
        return self.proto.text

    @property
    def token_ids(self) -> Sequence[int]:
        return self.proto.token_ids

    @property
    def logprobs(self) -> Sequence[TokenLogprob]:
        return self.proto.logprobs

    @property
    def finish_reason(self) -> FinishReason:
        return _REASONS[self.proto.finish_reason]

    @property
    def usage(self) -> Usage:
        return self.proto.usage

    def __getattr__(self, name: str) -> Any:
        return getattr(self.proto, name)

    def __eq__(self, other: object) -> bool:
        return bool(self.proto == getattr(other, "proto", other))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.proto,)

    def __repr__(self) -> str:
        return repr(self.proto)


class ChatChunk(_Chunk[chat_pb2.ChatChunk]):
    """What is new in one choice of a chat."""

    __slots__ = ()

    @property
    def reasoning(self) -> str:
        return self.proto.reasoning

    @property
    def tool_calls(self) -> Sequence[chat_pb2.ToolCallDelta]:
        return self.proto.tool_calls


class CompletionChunk(_Chunk[completion_pb2.CompletionChunk]):
    """What is new in one choice of a completion."""

    __slots__ = ()
