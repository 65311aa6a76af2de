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
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.openai import shapes
from tokenwire_server.gateway.openai.shapes import event
from tokenwire_server.service.reply_parts import ReplyPart, completion_chunk, text_of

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
        self._envelope: Json = {}
        self._offsets: Counter[int] = Counter()

    def reply(self, response: CompletionResponse) -> Json:
        choices = [self._choice(choice) for choice in response.choices]
        return {
            **shapes.envelope(response, "text_completion"),
            "choices": choices,
            "usage": shapes.usage(response.usage),
            **shapes.weights_version(response),
        }

    def events(self, part: ReplyPart[CompletionChunk]) -> bytes:
        if part.details is None:
            choice = {"index": part.index, "text": text_of(part.events), **_GOES_ON}
            return event({**self._envelope, "choices": [choice]})
        chunk = completion_chunk(part)
        envelope = self._envelope = self._envelope or shapes.envelope(chunk, "text_completion")
        more = shapes.running_usage(chunk) | shapes.weights_version(chunk)
        data = event({**envelope, "choices": [self._choice(chunk)], **more})
        if self._include_usage and chunk.HasField("usage"):
            data += event({**envelope, "choices": [], "usage": shapes.usage(chunk.usage)})
        return data

    def _choice(self, source: CompletionChoice | CompletionChunk) -> Json:
        choice = {
            "index": source.index,
            "text": source.text,
            "logprobs": None,
            **shapes.ending(source),
        }
        if self._logprobs:
            tokens = [*(source.prompt_logprobs if self._echo else ()), *source.logprobs]
            choice["logprobs"] = self._columns(source.index, tokens)
        if self._lists_prompt_logprobs and source.prompt_logprobs:
            choice["prompt_logprobs"] = shapes.prompt_logprobs(source.prompt_logprobs)
        for key in ("token_ids", "prompt_token_ids"):
            if ids := getattr(source, key):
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
