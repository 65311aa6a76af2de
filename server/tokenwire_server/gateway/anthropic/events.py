"""A reply as a Message object, and as the events that build it."""

import secrets
from typing import Any

import msgspec

from tokenwire.errors import InternalError
from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH, Usage
from tokenwire_server.gateway.anthropic.requests import Translation
from tokenwire_server.gateway.http.json_output import Json, named_event
from tokenwire_server.gateway.translate import thoughts
from tokenwire_server.gateway.translate.blocks import (
    Block,
    Blocks,
    Change,
    arguments_object,
    parsed_arguments,
)
from tokenwire_server.gateway.translate.extensions import kv_transfer_params, weights_changes
from tokenwire_server.service.reply_parts import ReplyPart

_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{%b:%b}}\n\n'
)
_DELTAS = {
    "reasoning": b'"type":"thinking_delta","thinking"',
    "text": b'"type":"text_delta","text"',
    "call": b'"type":"input_json_delta","partial_json"',
}


class MessageWriter:
    def __init__(self, translation: Translation) -> None:
        self._hides_thoughts = translation.hides_thoughts
        self._max_tokens = translation.request.sampling.max_tokens
        self._blocks = Blocks()
        self._opening: Json = {}
        self._last = ChatChunk()

    def events(self, part: ReplyPart[ChatChunk]) -> bytes:
        """The events that end the stream are `ending`."""
        data = b""
        if part.details is not None:
            self._last = part.details
            data = b"" if self._opening else self._open(part.details)
        for change, block in self._blocks.follow(part):
            data += self._events_for(change, block)
        return data

    def ending(self) -> bytes:
        """Arguments that were streamed cannot be taken back, and SDKs would complete them."""
        inputs = (parsed_arguments(block) for block in self._blocks.all if block.kind == "call")
        if self._last.finish_reason != FINISH_REASON_LENGTH and None in inputs:
            raise InternalError("the model wrote a tool call whose arguments are no JSON object")
        delta = _event(
            "message_delta",
            delta=self._stop(),
            usage=_usage(self._last.usage),
            **kv_transfer_params(self._last),
        )
        return delta + _event("message_stop")

    def message(self) -> Json:
        content = [self._content(block) for block in self._blocks.all]
        return {
            **self._opening,
            "content": content,
            **self._stop(),
            "usage": _usage(self._last.usage),
            **kv_transfer_params(self._last),
        }

    def _open(self, first: ChatChunk) -> bytes:
        self._opening = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": first.model,
            "weights_version": first.weights_version,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(first.running_usage),
        }
        return _event("message_start", message=self._opening)

    def _stop(self) -> Json:
        last = self._last
        if last.finish_reason == FINISH_REASON_LENGTH:
            was_lowered = last.usage.completion_tokens < self._max_tokens
            reason = "model_context_window_exceeded" if was_lowered else "max_tokens"
        elif any(block.kind == "call" for block in self._blocks.all):
            reason = "tool_use"
        else:
            reason = "stop_sequence" if last.stop_string else "end_turn"
        sequence = last.stop_string if reason == "stop_sequence" else None
        changes = weights_changes(self._blocks.weights_changes)
        return {"stop_reason": reason, "stop_sequence": sequence, **changes}

    def _events_for(self, change: Change, block: Block) -> bytes:
        index, is_thought = block.index, block.kind == "reasoning"
        if change is Change.GREW:
            return b"" if is_thought and self._hides_thoughts else _delta(block)
        if change is Change.OPENED:
            empty = self._content(block) | ({"signature": ""} if is_thought else {})
            return _event("content_block_start", index=index, content_block=empty)
        stop = _event("content_block_stop", index=index)
        if not is_thought:
            return stop
        delta = {"type": "signature_delta", "signature": self._signature(block)}
        return _event("content_block_delta", index=index, delta=delta) + stop

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": arguments_object(block),
            }
        thought = "" if self._hides_thoughts else block.text
        return {"type": "thinking", "thinking": thought, "signature": self._signature(block)}

    def _signature(self, block: Block) -> str:
        """A thought that is not shown comes back in its signature."""
        return thoughts.pack(block.text if self._hides_thoughts else "")


def _delta(block: Block) -> bytes:
    return _DELTA % (block.index, _DELTAS[block.kind], msgspec.json.encode(block.parts[-1]))


def _usage(counts: Usage) -> Json:
    """Here `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.completion_tokens,
    }


def _event(kind: str, **fields: Any) -> bytes:
    return named_event({"type": kind, **fields})
