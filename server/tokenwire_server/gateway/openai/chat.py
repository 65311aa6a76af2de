"""Chat replies in OpenAI's shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tokenwire.v1.chat_pb2 import ChatChoice, ChatChunk, ChatRequest, ChatResponse, ToolCallDelta
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire.v1.tokenizer_pb2 import TokenizeChatResponse
from tokenwire_server.chat.events import Arguments, Piece, Text
from tokenwire_server.gateway.http.exchange import Json, json_array
from tokenwire_server.gateway.openai import mistral, shapes
from tokenwire_server.gateway.openai.shapes import event

_encode = msgspec.json.Encoder().encode
_GOES_ON = b'},"logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n'
_TEXT = b'%b"content":%b},"finish_reason":null}]}\n\n'
_REASONING = b'%b"reasoning":%b,"reasoning_content":%b' + _GOES_ON
_ARGUMENTS = b'%b"tool_calls":[{"index":%d,"function":{"arguments":%b}}]' + _GOES_ON


class Style(NamedTuple):
    """What a request asks of its reply's shape."""

    shows_reasoning: bool = True
    prefix: str = ""
    """Mistral's API starts the reply with the text that it goes on from."""
    is_mistrals: bool = False


def reply(response: ChatResponse, style: Style) -> Json:
    return {
        **shapes.envelope(response, "chat.completion"),
        "choices": [_choice(choice, style) for choice in response.choices],
        "usage": shapes.usage(response.usage),
        **_prompt(response),
    }


class EventWriter:
    """Turns one stream's chunks, in order, into server-sent events."""

    def __init__(self, request: ChatRequest, include_usage: bool, style: Style) -> None:
        self._style = style
        self._whole_calls = mistral.WholeCalls() if style.is_mistrals else None
        self._include_usage = include_usage
        self._is_plain = not (
            request.return_token_ids
            or request.return_running_usage
            or request.sampling.HasField("logprobs")
        )
        self._may_call = bool(request.tools)
        self._envelope: Json = {}
        self._heads: dict[int, bytes] = {}  # For each open choice, its events up to the delta.

    def events(self, chunk: ChatChunk) -> bytes:
        head = self._heads.get(chunk.index)
        has_more = chunk.finish_reason or chunk.reasoning or (self._may_call and chunk.tool_calls)
        if head and self._is_plain and not (has_more or chunk.weights_changes):  # The usual case.
            return _TEXT % (head, _encode(chunk.text))
        data = b"" if head else self._open(chunk)
        calls = self._whole_calls.take(chunk) if self._whole_calls else chunk.tool_calls
        usage = shapes.running_usage(chunk)
        if self._style.is_mistrals and chunk.HasField("usage"):
            usage = {"usage": shapes.usage(chunk.usage)}
        data += event({**self._envelope, "choices": [_delta(chunk, calls, self._style)], **usage})
        if self._include_usage and chunk.HasField("usage"):
            data += event({**self._envelope, "choices": [], "usage": shapes.usage(chunk.usage)})
        return data

    def piece(self, index: int, piece: Piece) -> bytes | None:
        if not ((head := self._heads.get(index)) and self._is_plain):
            return None
        text = _encode(piece.text)
        if type(piece) is Text:
            return _TEXT % (head, text)
        if self._style.is_mistrals:
            return None
        if type(piece) is Arguments:
            return _ARGUMENTS % (head, piece.index, text)
        return _REASONING % (head, text, text) if self._style.shows_reasoning else None

    def _open(self, chunk: ChatChunk) -> bytes:
        envelope = self._envelope = self._envelope or shapes.envelope(
            chunk, "chat.completion.chunk"
        )
        self._heads[chunk.index] = (
            event(envelope)[:-3] + b',"choices":[{"index":%d,"delta":{' % chunk.index
        )
        opening = {
            "index": chunk.index,
            "delta": {"role": "assistant", "content": self._style.prefix},
            "finish_reason": None,
        }
        return event(
            {**envelope, "choices": [opening], **_prompt(chunk), **shapes.running_usage(chunk)}
        )


def _prompt(first: ChatResponse | ChatChunk) -> Json:
    data: Json = (
        {"prompt_token_ids": json_array(first.prompt_token_ids)} if first.prompt_token_ids else {}
    )
    if first.prompt_logprobs:
        data["prompt_logprobs"] = shapes.prompt_logprobs(first.prompt_logprobs)
    return data | token_reuse(first) | shapes.weights_version(first)


def token_reuse(first: ChatResponse | ChatChunk | TokenizeChatResponse) -> Json:
    if not first.HasField("token_reuse"):
        return {}
    reuse = first.token_reuse
    return {"token_reuse": {"kept": list(reuse.kept), "reencoded": list(reuse.reencoded)}}


def _choice(choice: ChatChoice, style: Style) -> Json:
    own = choice.message
    ids = {"token_ids": json_array(own.token_ids)} if own.token_ids else {}
    message = {
        "role": own.role,
        "content": "" if own.HasField("content") else None,
        **_texts(own.reasoning, style.prefix + own.content, style),
        **ids,
    }
    if stop := own.WhichOneof("stop_reason"):
        message["stop_reason"] = getattr(own, stop)
    if own.tool_calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in own.tool_calls
        ]
    logprobs = _logprobs(choice.logprobs)
    return {
        "index": choice.index,
        "message": message,
        "logprobs": logprobs,
        **shapes.ending(choice),
        **ids,
    }


def _delta(chunk: ChatChunk, calls: Sequence[ToolCallDelta], style: Style) -> Json:
    delta = _texts(chunk.reasoning, chunk.text, style)
    if news := [_call_delta(call) for call in calls if call.name or call.arguments]:
        delta["tool_calls"] = news
    choice = {"index": chunk.index, "delta": delta, "logprobs": _logprobs(chunk.logprobs)}
    if chunk.token_ids:
        choice["token_ids"] = list(chunk.token_ids)
    return choice | shapes.ending(chunk)


def _call_delta(call: ToolCallDelta) -> Json:
    if not call.name:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _texts(reasoning: str, text: str, style: Style) -> Json:
    content: Json = {"content": text} if text else {}
    if not reasoning or not style.shows_reasoning:
        return content
    if style.is_mistrals:
        return {"content": mistral.thinking_content(reasoning, text)}
    # Clients are split between the two names.
    return {"reasoning": reasoning, "reasoning_content": reasoning, **content}


def _logprobs(tokens: Sequence[TokenLogprob]) -> Json | None:
    def entry(token: TokenLogprob) -> Json:
        return {"token": token.text, "logprob": shapes.logprob(token), "bytes": list(token.piece)}

    def with_top(token: TokenLogprob) -> Json:
        return entry(token) | {"top_logprobs": list(map(entry, token.top))}

    return {"content": json_array(tokens, with_top)} if tokens else None
