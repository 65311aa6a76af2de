"""Encodes conversations with mistral-common, straight to ids."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from mistral_common.exceptions import MistralCommonException
from mistral_common.protocol.instruct import messages as native
from mistral_common.protocol.instruct import tool_calls
from mistral_common.protocol.instruct.chunk import TextChunk, ThinkChunk
from mistral_common.protocol.instruct.request import ChatCompletionRequest, ReasoningEffort

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.conversation import Conversation, Message, TextPart
from tokenwire_server.chat.probes import PROBE_USER, SampleRenderer
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.prompts.history.fitter import HistoryFitter
from tokenwire_server.prompts.history.joining import joined
from tokenwire_server.prompts.mistral.patches import DEFERRED_IMAGE, CachingEncoder
from tokenwire_server.prompts.renderer import NO_CONTEXT, RenderContext
from tokenwire_server.prompts.shaping.effort import USUAL_VARIABLES, nearest_level
from tokenwire_server.prompts.shaping.placeholders import Placeholder, find_placeholder
from tokenwire_server.tokenizers.backends.mistral import MistralTokenizer
from tokenwire_server.tokenizers.decoding import decode

_NOT_IN_NAMES = re.compile(r"[^a-zA-Z0-9_-]")
_REFUSALS = (MistralCommonException, ValueError, AssertionError)


class MistralRenderer:
    source = ""
    keeps_messages = False
    effort_variables = USUAL_VARIABLES

    def __init__(self, tokenizer: MistralTokenizer, cache_bytes: int) -> None:
        self._version = tokenizer.version
        self._thinks = self._version >= 13 and "[THINK]" in tokenizer.special_tokens
        self._encoder = CachingEncoder(tokenizer, cache_bytes)
        self.cache = self._encoder.cache
        self._tokenizer = tokenizer
        self._efforts = {level: level for level in _listed_efforts(tokenizer)}
        self.write = SampleRenderer(self._text, "", _REFUSALS)
        self._history = HistoryFitter(self.write)
        self.missing: dict[Capability, str] = {}
        if self._version < 2:
            self.missing[Capability.TOOLS] = "version 1 of Mistral's tokenizer has no tools"
        if self._version < 15:
            self.missing[Capability.REASONING_EFFORT] = (
                f"it needs version 15 of Mistral's tokenizer, and this is {self._version}"
            )
        elif not self._efforts:
            self.missing[Capability.REASONING_EFFORT] = "the tokenizer's file lists no levels"

    @cached_property
    def placeholder(self) -> Placeholder | None:
        return (
            find_placeholder(self.render, self._tokenizer) if self._encoder.defers_images else None
        )

    def fit(self, conversation: Conversation, context: RenderContext) -> Conversation:
        fitted = self._history.fit(conversation, context.write_calls)
        is_asking = fitted.add_generation_prompt and conversation.messages[-1].role != "assistant"
        if is_asking and fitted.messages[-1].role == "assistant":
            # A remark before a result now comes last, and only a user's turn can ask for more.
            asked = replace(conversation, messages=[*conversation.messages, Message("user", "")])
            return self._history.fit(asked, context.write_calls)
        return fitted

    def render(self, conversation: Conversation, context: RenderContext = NO_CONTEXT) -> Prompt:
        self._check_options(conversation)
        try:
            fitted = self.fit(conversation, context)
            return Prompt(self._encode(fitted, context), unplaced=fitted.images)
        except _REFUSALS as error:
            problem = f"Mistral's v{self._version} format does not allow this: {error}"
            raise InvalidRequestError(
                problem, field=self._field_at_fault(conversation, context)
            ) from None

    def _check_options(self, conversation: Conversation) -> None:
        if conversation.variables:
            problem = "a Mistral tokenizer has no chat template to take variables"
            raise UnsupportedError(problem, field="template_options.kwargs")
        last = conversation.messages[-1]
        if conversation.add_generation_prompt and last.role == "assistant":
            raise InvalidRequestError(
                "Mistral's format cannot open an assistant turn after another; end with a user or "
                "tool message, or set continue_final_message",
                field=f"messages[{len(conversation.messages) - 1}].role",
            )

    def _text(self, conversation: Conversation) -> str:
        ids = self._encode(conversation, NO_CONTEXT)
        return decode(self._tokenizer.decoder(skip_special=False), ids)

    def _encode(self, conversation: Conversation, context: RenderContext) -> list[int]:
        """Before version 7 the library refuses text before a call, though models write it.

        So it gets the calls alone, and the text's ids are put where the model sampled them.
        """
        messages = [message.with_calls_in_text() for message in conversation.messages]
        if self._version < 7:
            messages = _with_texts_beside_calls(messages)
        conversation = replace(conversation, messages=messages)
        calling = [message for message in messages if message.calls]
        needs_splice = self._version < 7 and any(any(message.texts) for message in calling)
        # The library merges neighbouring turns, and then their calls could not be told apart.
        if not needs_splice or any(a.calls and b.calls for a, b in pairwise(messages)):
            return self._encode_natively(conversation, context)
        bare = [replace(message, content="") if message.calls else message for message in messages]
        ids = self._encode_natively(replace(conversation, messages=bare), context)
        opener = self._tokenizer.token_id("[TOOL_CALLS]")
        spliced: list[int] = []
        # Counted from the end, because version 2 leaves out the calls of earlier rounds.
        shown = calling[len(calling) - ids.count(opener or -1) :]
        texts = ("\n".join(message.texts) for message in shown)
        for token_id in ids:
            if token_id == opener and (text := next(texts)):
                spliced += self._tokenizer.encode_text(text)
            spliced.append(token_id)
        return spliced

    def _encode_natively(self, conversation: Conversation, context: RenderContext) -> list[int]:
        messages = conversation.messages
        names = {call.id: _native_name(call.name) for message in messages for call in message.calls}
        # An assistant turn with nothing in it is left out: the format has no way to write one.
        converted = [
            self._message(message, names) for message in messages if not self._is_empty(message)
        ]
        if conversation.continue_final and not self._is_empty(messages[-1]):
            converted[-1].prefix = True
        tools = [tool_calls.Tool.from_openai(tool.as_openai_tool()) for tool in conversation.tools]
        effort = conversation.reasoning_effort
        effort = nearest_level(effort, self._efforts) if effort and self._efforts else None
        request: Any = ChatCompletionRequest(
            messages=converted,
            tools=tools or None,
            reasoning_effort=ReasoningEffort(effort) if effort else None,
        )
        return self._encoder.encode(request, context.cache_salt, context.context_length)

    def _is_empty(self, message: Message) -> bool:
        thought = self._thinks and message.reasoning
        return message.role == "assistant" and not (any(message.texts) or message.calls or thought)

    def _message(self, message: Message, names: dict[str, str]) -> Any:
        parts = [TextPart(message.content)] if isinstance(message.content, str) else message.content
        chunks: list[Any] = [
            TextChunk(text=part.text) if isinstance(part, TextPart) else DEFERRED_IMAGE
            for part in parts
            if not isinstance(part, TextPart) or part.text
        ]
        content = message.content if isinstance(message.content, str) else chunks or ""
        if message.role == "user":
            return native.UserMessage(content=content)
        if message.role == "tool":
            call_id = message.call_id or ""
            return native.ToolMessage(
                content=content, tool_call_id=call_id, name=names.get(call_id)
            )
        if message.role != "assistant":
            return native.SystemMessage(content=content)
        if message.reasoning and self._thinks:
            content = [ThinkChunk(thinking=message.reasoning), *chunks]
        calls = [
            tool_calls.ToolCall(
                id=call.id,
                function=tool_calls.FunctionCall(
                    name=_native_name(call.name), arguments=call.arguments_text
                ),
            )
            for call in message.calls
        ]
        return native.AssistantMessage(content=content or None, tool_calls=calls or None)

    def _field_at_fault(self, conversation: Conversation, context: RenderContext) -> str:
        """Finds the field at fault, which mistral-common does not name, by trying prefixes."""

        def refused(messages: Sequence[Message]) -> bool:
            try:
                start = replace(conversation, messages=messages, continue_final=False)
                self._encode(self.fit(start, context), context)
            except (*_REFUSALS, InvalidRequestError):
                return True
            return False

        if refused([PROBE_USER]):
            return "tools" if conversation.tools else "template_options"
        messages = conversation.messages
        index = bisect_left(
            range(len(messages) - 1), True, key=lambda end: refused(messages[: end + 1])
        )
        return f"messages[{index}]"


def _with_texts_beside_calls(messages: Sequence[Message]) -> list[Message]:
    """The library merges a turn with the assistant's texts before it, and would then refuse it."""
    merged: list[Message] = []
    for message in messages:
        texts: list[Message] = []
        while message.calls and merged and merged[-1].role == "assistant" and not merged[-1].calls:
            texts.append(merged.pop())
        merged.append(joined([*reversed(texts), message], like=message) if texts else message)
    return merged


def _listed_efforts(tokenizer: MistralTokenizer) -> list[str]:
    settings = tokenizer.reference.instruct_tokenizer.tokenizer.model_settings_builder
    effort = settings and settings.reasoning_effort
    return [ReasoningEffort(level).value for level in effort.values] if effort else []


def _native_name(name: str) -> str:
    """A model may call a name that the format forbids. Refusing it would block the conversation."""
    return _NOT_IN_NAMES.sub("_", name)[:64]
