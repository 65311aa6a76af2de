"""Chunks of a stream to the whole reply. The server's unary RPCs answer with the same fold."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from tokenwire.v1.audio_pb2 import TranscribeChunk, TranscribeResponse
from tokenwire.v1.chat_pb2 import ChatChunk, ChatResponse
from tokenwire.v1.completion_pb2 import CompletionChunk, CompletionResponse


class ChatFold:
    """Takes the chunks one at a time, and keeps none of them."""

    def __init__(self) -> None:
        self._response = ChatResponse()
        self._texts: defaultdict[int, list[str]] = defaultdict(list)
        self._thoughts: defaultdict[int, list[str]] = defaultdict(list)
        self._arguments: defaultdict[tuple[int, int], list[str]] = defaultdict(list)

    def add(self, chunk: ChatChunk) -> None:
        response, index = self._response, chunk.index
        if not response.choices:
            response.prompt_token_ids.extend(chunk.prompt_token_ids)
            response.prompt_logprobs.MergeFrom(chunk.prompt_logprobs)
            response.ignored.extend(chunk.ignored)
            if chunk.HasField("token_reuse"):
                response.token_reuse.CopyFrom(chunk.token_reuse)
        message = _add_shared(response, chunk).message
        if chunk.token_ids:
            message.token_ids.extend(chunk.token_ids)
        if chunk.text:
            self._texts[index].append(chunk.text)
        if chunk.reasoning:
            self._thoughts[index].append(chunk.reasoning)
        for delta in chunk.tool_calls:
            if (index, delta.index) not in self._arguments:
                message.tool_calls.add(id=delta.id, name=delta.name)
            self._arguments[index, delta.index].append(delta.arguments)

    def result(self) -> ChatResponse:
        for choice in self._response.choices:
            message, index = choice.message, choice.index
            message.role = "assistant"
            if index in self._texts or not message.tool_calls:
                message.content = "".join(self._texts[index])
            if index in self._thoughts:
                message.reasoning = "".join(self._thoughts[index])
            for position, call in enumerate(message.tool_calls):
                call.arguments = "".join(self._arguments[index, position])
            if message.token_ids and (stop := choice.WhichOneof("stop_reason")):
                setattr(message, stop, getattr(choice, stop))
        return self._response


class CompletionFold:
    def __init__(self) -> None:
        self._response = CompletionResponse()
        self._texts: defaultdict[int, list[str]] = defaultdict(list)

    def add(self, chunk: CompletionChunk) -> None:
        choice = _add_shared(self._response, chunk)
        if chunk.index not in self._texts:
            choice.prompt_token_ids.extend(chunk.prompt_token_ids)
            choice.prompt_logprobs.MergeFrom(chunk.prompt_logprobs)
        if chunk.token_ids:
            choice.token_ids.extend(chunk.token_ids)
        self._texts[chunk.index].append(chunk.text)

    def result(self) -> CompletionResponse:
        for choice in self._response.choices:
            choice.text = "".join(self._texts[choice.index])
        return self._response


def fold_chat(chunks: Iterable[ChatChunk]) -> ChatResponse:
    fold = ChatFold()
    for chunk in chunks:
        fold.add(chunk)
    return fold.result()


def fold_completion(chunks: Iterable[CompletionChunk]) -> CompletionResponse:
    fold = CompletionFold()
    for chunk in chunks:
        fold.add(chunk)
    return fold.result()


def _add_shared(
    response: ChatResponse | CompletionResponse, chunk: ChatChunk | CompletionChunk
) -> Any:
    """Adds what both kinds of chunk have, and returns the chunk's choice."""
    choices = response.choices
    if not choices:
        response.id, response.model = chunk.id, chunk.model
        response.weights_version = chunk.weights_version
    while len(choices) <= chunk.index:
        choices.add(index=len(choices))
    choice = choices[chunk.index]
    if chunk.logprobs:
        choice.logprobs.extend(chunk.logprobs)
    if chunk.weights_changes:
        choice.weights_changes.extend(chunk.weights_changes)
    if chunk.finish_reason:
        choice.finish_reason, choice.routed_experts = chunk.finish_reason, chunk.routed_experts
        if chunk.kv_transfer_params:
            response.kv_transfer_params = chunk.kv_transfer_params
        if stop := chunk.WhichOneof("stop_reason"):
            setattr(choice, stop, getattr(chunk, stop))
    if chunk.HasField("usage"):
        response.usage.CopyFrom(chunk.usage)
    return choice


def fold_transcript(chunks: Sequence[TranscribeChunk]) -> TranscribeResponse:
    segments, last = [chunk.segment for chunk in chunks if chunk.HasField("segment")], chunks[-1]
    return TranscribeResponse(
        model=last.model,
        text="".join(segment.text for segment in segments).lstrip(),
        language=last.language,
        duration=last.duration,
        segments=segments,
        usage=last.usage,
    )
