"""Chat replies in OpenAI's shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from tokenwire.v1.chat_pb2 import ChatChoice, ChatChunk, ChatResponse
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire.v1.tokenizer_pb2 import RenderResponse, TokenizeChatResponse
from tokenwire_server.chat.events import Arguments, CallStart, Event, Reasoning, Text
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.openai import mistral, shapes
from tokenwire_server.gateway.openai.shapes import event
from tokenwire_server.gateway.translate.extensions import kv_transfer_params
from tokenwire_server.service.reply_parts import ReplyPart

_encode = msgspec.json.Encoder().encode
_GOES_ON = b',"logprobs":null,"finish_reason":null,"stop_reason":null}]}\n\n'


class Style(NamedTuple):
    """What a request asks of its reply's shape."""

    shows_reasoning: bool = True
    prefix: str = ""
    """Mistral's API starts the reply with the text that it goes on from."""
    is_mistrals: bool = False
    spells_ids: bool = False
    """Tokens are named by their ids."""


def reply(response: ChatResponse, style: Style) -> Json:
    return {
        **shapes.envelope(response, "chat.completion"),
        "choices": [_choice(choice, style) for choice in response.choices],
        "usage": shapes.usage(response.usage),
        **_prompt(response),
        **kv_transfer_params(response),
    }


class EventWriter:
    """Turns one stream's parts, in order, into server-sent events."""

    def __init__(self, include_usage: bool, style: Style) -> None:
        self._style = style
        self._whole_calls = mistral.WholeCalls() if style.is_mistrals else None
        self._include_usage = include_usage
        self._envelope: Json = {}
        self._heads: dict[int, bytes] = {}  # For each open choice, its events up to the delta.

    def events(self, part: ReplyPart[ChatChunk]) -> bytes:
        details, events = part.details, part.events
        opening = b"" if part.index in self._heads else self._open(part)
        if self._whole_calls:
            events = self._whole_calls.take(part)
        delta = _encode(_delta(events, self._style))
        if details is None:
            return b"%b%b%b%b" % (opening, self._heads[part.index], delta, _GOES_ON)
        choice = {
            "index": part.index,
            "delta": msgspec.Raw(delta),
            "logprobs": _logprobs(details.logprobs, self._style),
            **({"token_ids": list(details.token_ids)} if details.token_ids else {}),
            **shapes.ending(details),
        }
        total = {"usage": shapes.usage(details.usage)} if details.HasField("usage") else {}
        usage = total if total and self._style.is_mistrals else shapes.running_usage(details)
        data = opening + event(
            {**self._envelope, "choices": [choice], **usage, **kv_transfer_params(details)}
        )
        if total and self._include_usage:
            data += event({**self._envelope, "choices": [], **total})
        return data

    def _open(self, part: ReplyPart[ChatChunk]) -> bytes:
        details = ChatChunk() if part.details is None else part.details
        self._envelope = self._envelope or shapes.envelope(details, "chat.completion.chunk")
        self._heads[part.index] = (
            event(self._envelope)[:-3] + b',"choices":[{"index":%d,"delta":' % part.index
        )
        opening = {
            "index": part.index,
            "delta": {"role": "assistant", "content": self._style.prefix},
            "finish_reason": None,
        }
        more = _prompt(details) | shapes.running_usage(details)
        return event({**self._envelope, "choices": [opening], **more})


def _prompt(first: ChatResponse | ChatChunk) -> Json:
    data: Json = (
        {"prompt_token_ids": json_array(first.prompt_token_ids)} if first.prompt_token_ids else {}
    )
    if first.prompt_logprobs:
        data["prompt_logprobs"] = shapes.prompt_logprobs(first.prompt_logprobs)
    return data | token_reuse(first) | shapes.weights_version(first)


def token_reuse(first: ChatResponse | ChatChunk | TokenizeChatResponse | RenderResponse) -> Json:
    if not first.HasField("token_reuse"):
        return {}
    reuse = first.token_reuse
    return {"token_reuse": {"kept": list(reuse.kept), "reencoded": list(reuse.reencoded)}}


def _choice(choice: ChatChoice, style: Style) -> Json:
    source = choice.message
    ids = {"token_ids": json_array(source.token_ids)} if source.token_ids else {}
    message = {
        "role": source.role,
        "content": "" if source.HasField("content") else None,
        **_texts(source.reasoning, style.prefix + source.content, style),
        **ids,
    }
    if stop := source.WhichOneof("stop_reason"):
        message["stop_reason"] = getattr(source, stop)
    if source.tool_calls:
        message["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in source.tool_calls
        ]
    logprobs = _logprobs(choice.logprobs, style)
    return {
        "index": choice.index,
        "message": message,
        "logprobs": logprobs,
        **shapes.ending(choice),
        **ids,
    }


def _delta(events: Sequence[Event], style: Style) -> Json:
    reasoning = text = ""
    calls: list[Json] = []
    for item in events:
        if type(item) is Text:
            text += item.text
        elif type(item) is Reasoning:
            reasoning += item.text
        elif type(item) is CallStart:
            function = {"name": item.name, "arguments": ""}
            calls.append(
                {"index": item.index, "id": item.id, "type": "function", "function": function}
            )
        elif type(item) is Arguments:
            if not calls:
                calls.append({"index": item.index, "function": {"arguments": ""}})
            calls[-1]["function"]["arguments"] += item.text
    delta = _texts(reasoning, text, style)
    if calls:
        delta["tool_calls"] = calls
    return delta


def _texts(reasoning: str, text: str, style: Style) -> Json:
    content: Json = {"content": text} if text else {}
    if not reasoning or not style.shows_reasoning:
        return content
    if style.is_mistrals:
        return {"content": mistral.thinking_content(reasoning, text)}
    # Clients are split between the two names.
    return {"reasoning": reasoning, "reasoning_content": reasoning, **content}


def _logprobs(tokens: Sequence[TokenLogprob], style: Style) -> Json | None:
    def entry(token: TokenLogprob) -> Json:
        name = shapes.id_name(token) if style.spells_ids else token.text
        return {"token": name, "logprob": shapes.logprob(token), "bytes": list(token.piece)}

    def with_top(token: TokenLogprob) -> Json:
        return entry(token) | {"top_logprobs": list(map(entry, token.top))}

    return {"content": json_array(tokens, with_top)} if tokens else None
