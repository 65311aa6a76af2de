"""Completion replies in OpenAI's shapes."""

from collections import Counter
from operator import attrgetter

from tokenwire.v1.completion_pb2 import (
    CompletionChoice,
    CompletionChunk,
    CompletionRequest,
    CompletionResponse,
)
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire_server.chat.events import Piece
from tokenwire_server.gateway.http.exchange import Json, json_array
from tokenwire_server.gateway.openai import shapes
from tokenwire_server.gateway.openai.shapes import event

_GOES_ON = dict.fromkeys(("logprobs", "finish_reason", "stop_reason"))


class CompletionWriter:
    def __init__(
        self, request: CompletionRequest, lists_prompt_logprobs: bool, include_usage: bool
    ) -> None:
        """With `echo`, a prompt's scores go in `logprobs`. vLLM's own field lists them apart."""
        self._logprobs = request.sampling.HasField("logprobs")
        self._echo = request.echo
        self._lists_prompt_logprobs = lists_prompt_logprobs
        self._include_usage = include_usage
        self._is_plain = not (
            self._logprobs or request.return_token_ids or request.return_running_usage
        )
        self._envelope: Json = {}
        self._begun: set[int] = set()
        self._offsets: Counter[int] = Counter()

    def reply(self, response: CompletionResponse) -> Json:
        choices = [self._choice(choice) for choice in response.choices]
        return {
            **shapes.envelope(response, "text_completion"),
            "choices": choices,
            "usage": shapes.usage(response.usage),
            **shapes.weights_version(response),
        }

    def events(self, chunk: CompletionChunk) -> bytes:
        envelope = self._envelope = self._envelope or shapes.envelope(chunk, "text_completion")
        self._begun.add(chunk.index)
        more = shapes.running_usage(chunk) | shapes.weights_version(chunk)
        data = event({**envelope, "choices": [self._choice(chunk)], **more})
        if self._include_usage and chunk.HasField("usage"):
            data += event({**envelope, "choices": [], "usage": shapes.usage(chunk.usage)})
        return data

    def piece(self, index: int, piece: Piece) -> bytes | None:
        if not self._is_plain or index not in self._begun:
            return None
        choice = {"index": index, "text": piece.text, **_GOES_ON}
        return event({**self._envelope, "choices": [choice]})

    def _choice(self, own: CompletionChoice | CompletionChunk) -> Json:
        choice = {"index": own.index, "text": own.text, "logprobs": None, **shapes.ending(own)}
        if self._logprobs:
            tokens = [*(own.prompt_logprobs if self._echo else ()), *own.logprobs]
            choice["logprobs"] = self._columns(own.index, tokens)
        if self._lists_prompt_logprobs and own.prompt_logprobs:
            choice["prompt_logprobs"] = shapes.prompt_logprobs(own.prompt_logprobs)
        for key in ("token_ids", "prompt_token_ids"):
            if ids := getattr(own, key):
                choice[key] = json_array(ids)
        return choice

    def _columns(self, index: int, tokens: list[TokenLogprob]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # A character belongs to the token that has its first byte.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.piece)
        return {
            "tokens": json_array(tokens, attrgetter("text")),
            "token_logprobs": json_array(tokens, shapes.logprob),
            "top_logprobs": json_array(tokens, _by_text),
            "text_offset": json_array(offsets),
        }


def _by_text(token: TokenLogprob) -> Json | None:
    if not token.HasField("logprob"):
        return None
    entries: Json = {}
    for other in (*token.top, token):
        entries.setdefault(other.text, shapes.logprob(other))
    return entries
