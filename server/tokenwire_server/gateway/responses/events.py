"""A reply as a Response object, and as the events that build it."""

import time
from collections.abc import Iterator
from typing import Any

import msgspec

from tokenwire.v1.chat_pb2 import ChatChunk
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH, Usage
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.json_output import Json, named_event
from tokenwire_server.gateway.responses.custom_input import InputReader
from tokenwire_server.gateway.responses.requests import Translation
from tokenwire_server.gateway.responses.stored import item_id, new_response_id
from tokenwire_server.gateway.responses.tools import SEARCH
from tokenwire_server.gateway.translate import thoughts
from tokenwire_server.gateway.translate.blocks import Block, Blocks, Change, arguments_object
from tokenwire_server.gateway.translate.extensions import kv_transfer_params, weights_changes
from tokenwire_server.service.reply_parts import ReplyPart

_DELTA = b'%b,"sequence_number":%d,"delta":%b}\n\n'
# By the kind of a block, or for a call by the type of its tool. A search has no deltas.
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
_STREAMS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "function": "response.function_call_arguments",
    "custom": "response.custom_tool_call_input",
}
# The settings that a response repeats, each with what it says if the request does not.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "previous_response_id", "max_output_tokens")),
    **dict.fromkeys(("temperature", "top_p", "reasoning")),
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "metadata": {},
    "text": {"format": {"type": "text"}},
}


class ResponseWriter:
    def __init__(self, body: Fields, translation: Translation) -> None:
        self._translation = translation
        self._blocks = Blocks()
        self._sent = 0
        self._delta_head = b""  # What all deltas of the open block start with.
        self._kind = ""  # The open block's, as a key of `_ID_PREFIXES`.
        self._input = InputReader()
        self.response: Json = {
            "id": new_response_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": translation.request.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{
                key: body.data[key] if key in body else default
                for key, default in _REPEATED.items()
            },
            "tools": translation.tools.repeated,
            "store": body.boolean("store") is not False,
            "background": False,
            "truncation": "disabled",
        }

    def events(self, part: ReplyPart[ChatChunk]) -> bytes:
        """Also brings `response` up to date. The event that ends the stream is `ending`."""
        data, details = b"", part.details
        if details is not None and not self._sent:
            self.response |= {"model": details.model, "weights_version": details.weights_version}
            data = self._opening()
        for change, block in self._blocks.follow(part):
            if change is Change.GREW:
                more = block.parts[-1]
                data += self._delta(self._input.feed(more) if self._kind == "custom" else more)
            else:
                data += b"".join((self._open if change is Change.OPENED else self._close)(block))
        if details is not None and details.finish_reason:
            self._finish(details)
        return data

    def ending(self) -> bytes:
        return self._whole(self.response["status"])

    def failure(self, error: Json) -> bytes:
        """Some clients look for the first of these events, and some for the second."""
        data = b"" if self._sent else self._opening()
        code = "rate_limit_exceeded" if error["type"] == "rate_limit_error" else "server_error"
        code = error["code"] if error["code"] == "context_length_exceeded" else code
        self.response |= {"status": "failed", "error": {"code": code, "message": error["message"]}}
        details = {key: error[key] for key in ("code", "message", "param")}
        return data + self._event("error", **details, error=error) + self.ending()

    def _opening(self) -> bytes:
        return self._whole("created") + self._whole("in_progress")

    def _finish(self, last: ChatChunk) -> None:
        self.response |= {"status": "completed", "usage": _usage(last.usage)}
        self.response |= weights_changes(self._blocks.weights_changes) | kv_transfer_params(last)
        if last.finish_reason == FINISH_REASON_LENGTH:
            self.response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }

    def _open(self, block: Block) -> Iterator[bytes]:
        is_call = block.kind == "call"
        self._kind = self._translation.tools.definition(block.name).type if is_call else block.kind
        self._input, self._delta_head = InputReader(), b""
        if stream := _STREAMS.get(self._kind):
            head = {"type": f"{stream}.delta", **self._place(block), **_scores(block)}
            self._delta_head = named_event(head)[:-3]
        item = self._item(block, is_open=True)
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if not is_call:
            yield self._event(
                "response.content_part.added", **self._place(block), part=_part(block)
            )

    def _close(self, block: Block) -> Iterator[bytes]:
        if self._kind == "custom":
            yield self._delta(self._input.finish(block.text, block.is_whole))
        self.response["output"].append(item := self._item(block, is_open=False))
        done, place = f"{_STREAMS.get(self._kind)}.done", self._place(block)
        if self._kind == "function":
            yield self._event(done, **place, name=item["name"], arguments=block.text)
        elif self._kind == "custom":
            yield self._event(done, **place, input=item["input"])
        elif block.kind != "call":
            yield self._event(done, **place, text=block.text, **_scores(block))
            yield self._event("response.content_part.done", **place, part=_part(block))
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _delta(self, text: str) -> bytes:
        if not (text and self._delta_head):
            return b""
        event = _DELTA % (self._delta_head, self._sent, msgspec.json.encode(text))
        self._sent += 1
        return event

    def _item(self, block: Block, is_open: bool) -> Json:
        status = "in_progress" if is_open else "completed" if block.is_whole else "incomplete"
        item: Json = {"id": self._id(block), "status": status}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._call(block)
        item["content"] = [] if is_open else [_part(block)]
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        if self._translation.packs_thoughts and not is_open:
            item["encrypted_content"] = thoughts.pack(block.text)
        return item | {"type": "reasoning", "summary": []}

    def _call(self, block: Block) -> Json:
        _, name, namespace = self._translation.tools.definition(block.name)
        names = {"name": name, "namespace": namespace} if namespace else {"name": name}
        if self._kind == "function":
            return {"type": "function_call", **names, "arguments": block.text}
        if self._kind == SEARCH:
            arguments = arguments_object(block)
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        call = {"type": "custom_tool_call", **names, "input": self._input.text}
        if self._input.leaves_out_some_of(block.text):
            call["unreadable_arguments"] = block.text
        return call

    def _place(self, block: Block) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _id(self, block: Block) -> str:
        return item_id(_ID_PREFIXES[self._kind], self.response["id"], block.index)

    def _whole(self, kind: str) -> bytes:
        return self._event(f"response.{kind}", response=self.response)

    def _event(self, kind: str, **fields: Any) -> bytes:
        data = {"type": kind, "sequence_number": self._sent, **fields}
        self._sent += 1
        return named_event(data)


def _scores(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "text" else {}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _usage(counts: Usage) -> Json:
    return {
        "input_tokens": counts.prompt_tokens,
        "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": counts.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": counts.reasoning_tokens},
        "total_tokens": counts.total_tokens,
    }
