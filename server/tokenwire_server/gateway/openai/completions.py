"""Completion replies in OpenAI's shapes."""

from collections.abc import Callable
from functools import partial

from tokenwire.v1.completion_pb2 import (
    CompletionChoice,
    CompletionChunk,
    CompletionRequest,
    CompletionResponse,
)
from tokenwire.v1.generation_pb2 import TokenLogprob
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.json_output import Json, json_array
from tokenwire_server.gateway.openai import shapes
from tokenwire_server.gateway.openai.offsets import TextOffsets
from tokenwire_server.gateway.openai.shapes import event
from tokenwire_server.gateway.translate.extensions import kv_transfer_params
from tokenwire_server.service.reply_parts import ReplyPart, completion_chunk, text_of

_GOES_ON = dict.fromkeys(("logprobs", "finish_reason", "stop_reason"))


class CompletionWriter:
    def __init__(self, request: CompletionRequest, body: Fields, include_usage: bool) -> None:
        """With `echo`, a prompt's scores go in `logprobs`. vLLM's own field lists them apart."""
        self._logprobs = request.sampling.HasField("logprobs") or request.sampling.logprob_token_ids
        self._name = shapes.id_name if body.boolean("return_tokens_as_token_ids") else _name
        self._request = request
        self._lists_prompt_logprobs = "prompt_logprobs" in body
        self._include_usage = include_usage
        self._envelope: Json = {}
        self._offsets: dict[int, TextOffsets] = {}
        self._waiting: dict[int, list[TokenLogprob]] = {}  # Tokens whose text is still held back.

    def reply(self, response: CompletionResponse) -> Json:
        choices = [self._choice(choice) for choice in response.choices]
        return {
            **shapes.envelope(response, "text_completion"),
            "choices": choices,
            "usage": shapes.usage(response.usage),
            **shapes.weights_version(response),
            **kv_transfer_params(response),
        }

    def events(self, part: ReplyPart[CompletionChunk]) -> bytes:
        if part.details is None:
            choice = {"index": part.index, "text": text_of(part.events), **_GOES_ON}
            return event({**self._envelope, "choices": [choice]})
        chunk = completion_chunk(part)
        envelope = self._envelope = self._envelope or shapes.envelope(chunk, "text_completion")
        more = (
            shapes.running_usage(chunk) | shapes.weights_version(chunk) | kv_transfer_params(chunk)
        )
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
            choice["logprobs"] = self._columns(source)
        if self._lists_prompt_logprobs and source.prompt_logprobs:
            choice["prompt_logprobs"] = shapes.prompt_logprobs(source.prompt_logprobs)
        for key in ("token_ids", "prompt_token_ids"):
            if ids := getattr(source, key):
                choice[key] = json_array(ids)
        return choice

    def _columns(self, source: CompletionChoice | CompletionChunk) -> Json:
        if source.index not in self._offsets:
            self._offsets[source.index] = TextOffsets(self._request.sampling.stop)
        offsets, text = self._offsets[source.index], source.text
        echoed = list(source.prompt_logprobs) if self._request.echo else []
        tokens = [*self._waiting.pop(source.index, ()), *echoed, *source.logprobs]
        starts: list[int] = []
        if echoed and (typed := self._typed_prompt(source.index)):
            starts = offsets.place_prompt(typed, [token.piece for token in echoed])
            text = text[len(typed) :]
        pieces = [token.piece for token in tokens[len(starts) :]]
        starts += offsets.place(text, pieces, is_last=bool(source.finish_reason))
        tokens, self._waiting[source.index] = tokens[: len(starts)], tokens[len(starts) :]
        return {
            "tokens": json_array(tokens, self._name),
            "token_logprobs": json_array(tokens, shapes.logprob),
            "top_logprobs": json_array(tokens, partial(_by_name, self._name)),
            "text_offset": json_array(starts),
        }

    def _typed_prompt(self, index: int) -> str:
        """The echo of a choice, unless it may have been decoded from ids."""
        request = self._request
        if request.HasField("truncate_prompt_tokens"):
            return ""
        return request.prompts[index // (request.sampling.n or 1)].text


def _name(token: TokenLogprob) -> str:
    """A token that is not whole characters is written as its bytes, so that no two look alike."""
    if token.text.encode() == token.piece:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)


def _by_name(name_of: Callable[[TokenLogprob], str], token: TokenLogprob) -> Json | None:
    """Two ids can have the same bytes. The chosen one keeps the name, or else the likelier."""
    if not token.HasField("logprob"):
        return None
    owners = {name_of(token): token.token_id}
    entries: Json = {}
    for other in (*token.top, token):
        if owners.setdefault(name := name_of(other), other.token_id) != other.token_id:
            name = shapes.id_name(other)
        entries[name] = shapes.logprob(other)
    return entries
