"""A reply as a sequence of blocks, for the APIs that give each thought, text and call its own."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

import msgspec

from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH, WeightsChange
from tokenwire_server.chat.events import Arguments, CallStart, Reasoning, Text
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.service.reply_parts import ReplyPart

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    name: str = ""
    call_id: str = ""
    parts: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def text(self) -> str:
        """The thought, the text, or the call's arguments."""
        return "".join(self.parts)


def parsed_arguments(call: Block) -> Json | None:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(call.text or "{}", type=Json)
    return None


def arguments_object(call: Block) -> Json:
    """Where they must be an object, arguments that are none are kept whole under a key of ours."""
    arguments = parsed_arguments(call)
    return {"unreadable_arguments": call.text} if arguments is None else arguments


class Change(Enum):
    OPENED = auto()
    GREW = auto()
    """By the last of its parts."""
    CLOSED = auto()


Changes = Iterator[tuple[Change, Block]]


class Blocks:
    """Follows the parts of one choice. Only one block is open at a time."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self.weights_changes: list[WeightsChange] = []
        self._open: Block | None = None
        self._waiting: list[tuple[Kind, str]] = []  # Stray text from the middle of a call.

    def follow(self, part: ReplyPart[ChatChunk]) -> Changes:
        for event in part.events:
            if type(event) is Text:
                yield from self._write("text", event.text)
            elif type(event) is Reasoning:
                yield from self._write("reasoning", event.text)
            elif type(event) is Arguments:
                yield from self._write("call", event.text)
            elif type(event) is CallStart:
                yield from self._close_call()
                yield from self._begin(Block("call", len(self.all), event.name, event.id))
            else:
                yield from self._close_call(is_whole=True)
        if (details := part.details) is not None:
            self.weights_changes += details.weights_changes
            if details.finish_reason:
                yield from self._close_call()
                yield from self._close(is_whole=details.finish_reason != FINISH_REASON_LENGTH)

    def _write(self, kind: Kind, text: str) -> Changes:
        if not self._open or self._open.kind != kind:
            if self._open and self._open.kind == "call":
                self._waiting.append((kind, text))
                return
            yield from self._begin(Block(kind, len(self.all)))
        self.all[-1].parts.append(text)
        yield Change.GREW, self.all[-1]

    def _begin(self, block: Block) -> Changes:
        yield from self._close(is_whole=True)
        self.all.append(block)
        self._open = block
        yield Change.OPENED, block

    def _close_call(self, is_whole: bool = False) -> Changes:
        if self._open and self._open.kind == "call":
            yield from self._close(is_whole)
            waiting, self._waiting = self._waiting, []
            for kind, text in waiting:
                yield from self._write(kind, text)

    def _close(self, is_whole: bool) -> Changes:
        if block := self._open:
            block.is_whole, self._open = is_whole, None
            yield Change.CLOSED, block
