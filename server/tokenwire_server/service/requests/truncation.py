"""Cuts the start off a prompt that is too long, and says what became of its sampled ids."""

import sys
from array import array
from collections.abc import Sequence
from dataclasses import replace

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire_server.chat.conversation import Conversation
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.tokenizers.base import Tokenizer


def truncated(prompt: Prompt, count: int | None, before: int = 0, after: int = 0) -> Prompt:
    """At most `count` ids: the first `before`, and then the last, of which `after` must fit."""
    if count is None or len(prompt.ids) <= count:
        return prompt
    if count < before + after:
        raise InvalidRequestError(
            f"keeps {count} tokens, but the special tokens around the text take {before + after}",
            field="truncate_prompt_tokens",
            numbers={"value": count, "minimum": before + after},
        )
    tail = prompt.last(count - before)
    if not before:
        return tail
    spans = [replace(span, start=span.start + before, end=span.end + before) for span in tail.spans]
    return replace(tail, ids=[*prompt.ids[:before], *tail.ids], spans=spans)


def truncated_chat(
    prompt: Prompt, count: int | None, conversation: Conversation, tokenizer: Tokenizer
) -> Prompt:
    """Keeps the BOS. A message whose sampled ids lose any is no longer listed as kept."""
    if count is None or len(prompt.ids) <= count:
        return prompt
    before = _opening_length(prompt.ids, tokenizer)
    short = truncated(prompt, count, before)
    cut_off = _kept_before(before + len(prompt.ids) - len(short.ids), prompt, conversation)
    if cut_off and conversation.requires_reuse:
        raise InvalidRequestError(
            "cannot be kept, as require_token_reuse demands: truncate_prompt_tokens cuts them",
            field=f"messages[{cut_off[0]}].token_ids",
        )
    return replace(short, kept=prompt.kept[len(cut_off) :])


def _opening_length(ids: Sequence[int], tokenizer: Tokenizer) -> int:
    """How many ids at the start of a chat are there to open any text."""
    opening = tokenizer.wrapping[0]
    if opening and list(ids[: len(opening)]) == opening:
        return len(opening)
    # Some tokenizers leave the BOS to the template. Others give that name to a turn's marker.
    return int(ids[0] == tokenizer.bos_token_id and ids.count(ids[0]) == 1)


def _kept_before(position: int, prompt: Prompt, conversation: Conversation) -> list[int]:
    """The kept messages that start before a position.

    Each is taken to stand at the first place that has its ids. If an earlier message has the same
    ids, that errs towards calling it cut.
    """
    packed, offset = array("I", prompt.ids if prompt.kept else ()), 0
    whole, size = packed.tobytes(), packed.itemsize
    for count, index in enumerate(prompt.kept):
        sampled = array("I", conversation.messages[index].token_ids).tobytes()
        start = whole.find(sampled, offset)
        while start > 0 and start % size:
            start = whole.find(sampled, start + 1)
        if start >= position * size:
            return prompt.kept[:count]
        offset = start + len(sampled)
    return prompt.kept


def length_to_fit(request: ChatRequest | CompletionRequest, context: int | None) -> int | None:
    """What the prompt must fit in. None if it is to be cut to fit."""
    return None if request.HasField("truncate_prompt_tokens") else context


def prompt_limit(request: ChatRequest | CompletionRequest, context: int | None) -> int | None:
    """How many tokens the prompt is to be cut to, if the request asks for that."""
    if not request.HasField("truncate_prompt_tokens"):
        return None
    kept, context = request.truncate_prompt_tokens, context or sys.maxsize
    if kept == -1:
        # No cut could make room for a limit as long as the context. It is clamped or refused.
        asked = request.sampling.max_tokens
        kept = context - (asked if 0 < asked < context else 1)
    elif not 0 < kept <= context:
        problem = f"must be -1, or from 1 to the context length of {context}, not {kept}"
        raise InvalidRequestError(problem, field="truncate_prompt_tokens")
    return min(kept, context - 1)
