"""Chunks of a stream to the whole reply. The server's unary RPCs answer with the same fold."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from tokenwire.v1.chat_pb2 import ChatChoice, ChatChunk, ChatResponse, ToolCallDelta
from tokenwire.v1.completion_pb2 import CompletionChoice, CompletionChunk, CompletionResponse

_Indexed = TypeVar("_Indexed", ChatChunk, CompletionChunk, ToolCallDelta)


def fold_chat(chunks: Sequence[ChatChunk]) -> ChatResponse:
    first = chunks[0]
    response = ChatResponse(
        id=first.id,
        model=first.model,
        usage=chunks[-1].usage,
        prompt_token_ids=first.prompt_token_ids,
        prompt_logprobs=first.prompt_logprobs,
        ignored=first.ignored,
        weights_version=first.weights_version,
        token_reuse=first.token_reuse if first.HasField("token_reuse") else None,
    )
    for own in _by_index(chunks):
        choice = response.choices.add()
        _fold_ending(choice, own)
        message = choice.message
        message.role = "assistant"
        message.token_ids.extend(token_id for chunk in own for token_id in chunk.token_ids)
        if message.token_ids and (stop := choice.WhichOneof("stop_reason")):
            setattr(message, stop, getattr(choice, stop))
        for deltas in _by_index([delta for chunk in own for delta in chunk.tool_calls]):
            arguments = "".join(delta.arguments for delta in deltas)
            message.tool_calls.add(id=deltas[0].id, name=deltas[0].name, arguments=arguments)
        if (text := "".join(chunk.text for chunk in own)) or not message.tool_calls:
            message.content = text
        if reasoning := "".join(chunk.reasoning for chunk in own):
            message.reasoning = reasoning
    return response


def fold_completion(chunks: Sequence[CompletionChunk]) -> CompletionResponse:
    first = chunks[0]
    response = CompletionResponse(
        id=first.id,
        model=first.model,
        usage=chunks[-1].usage,
        weights_version=first.weights_version,
    )
    for own in _by_index(chunks):
        choice = response.choices.add(
            text="".join(chunk.text for chunk in own),
            token_ids=[token_id for chunk in own for token_id in chunk.token_ids],
            prompt_token_ids=own[0].prompt_token_ids,
            prompt_logprobs=own[0].prompt_logprobs,
        )
        _fold_ending(choice, own)
    return response


def _by_index(items: Sequence[_Indexed]) -> list[list[_Indexed]]:
    groups: defaultdict[int, list[_Indexed]] = defaultdict(list)
    for item in items:
        groups[item.index].append(item)
    return [groups[index] for index in sorted(groups)]


def _fold_ending(
    choice: ChatChoice | CompletionChoice, chunks: Sequence[ChatChunk | CompletionChunk]
) -> None:
    last = chunks[-1]
    choice.index = last.index
    choice.finish_reason = last.finish_reason
    choice.logprobs.extend(entry for chunk in chunks for entry in chunk.logprobs)
    choice.weights_changes.extend(change for chunk in chunks for change in chunk.weights_changes)
    if stop := last.WhichOneof("stop_reason"):
        setattr(choice, stop, getattr(last, stop))
