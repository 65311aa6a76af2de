"""The keyword arguments of the clients' methods, named as in the OpenAI and vLLM APIs.

One that is left out, or None, takes the server's default. The protos describe each in full.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Required, TypedDict

from tokenwire._replies import ChatReply
from tokenwire.v1.conversation_pb2 import Message, Tool

__all__ = [
    "CallOptions",
    "ChatItem",
    "ChatOptions",
    "ClassifyOptions",
    "CompletionOptions",
    "DetokenizeChatOptions",
    "DetokenizeOptions",
    "EmbedOptions",
    "EncodeOptions",
    "History",
    "MessageDict",
    "Messages",
    "ModelOptions",
    "RerankOptions",
    "TokenizeChatOptions",
    "TokenizeOptions",
    "TranscribeOptions",
]


class MessageDict(TypedDict, total=False):
    """A message in OpenAI's shape, whose keys a type checker can check."""

    role: Required[Literal["system", "developer", "user", "assistant", "tool"]]
    content: str | Sequence[Any] | None
    name: str | None
    tool_calls: Sequence[Any] | None
    tool_call_id: str | None
    reasoning: str | None
    token_ids: Sequence[int] | None
    stop_reason: str | int | None
    weight: float | None


History = list[MessageDict | Message | ChatReply]
"""The type for a conversation that grows."""
Messages = Sequence[Mapping[str, Any] | Message | ChatReply]
ChatItem = Messages | Mapping[str, Any]
"""One of many conversations: its messages, or a dict with `messages` and options of its own."""


class CallOptions(TypedDict, total=False):
    timeout: float | None
    """Seconds for the whole call, in place of the client's."""
    metadata: Mapping[str, str] | None
    """gRPC metadata to send as well as the client's."""
    session_id: str | None
    """Calls with the same id go to the same replica, for as long as it is healthy."""


class ModelOptions(CallOptions, total=False):
    model: str | None
    """The model or adapter to use, in place of the client's."""


class _Conversation(ModelOptions, total=False):
    tools: Sequence[Mapping[str, Any] | Tool | Callable[..., Any]] | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    require_token_reuse: bool | None
    mm_processor_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class _Generation(CallOptions, total=False):
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    max_tokens: int | None
    max_completion_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    n: int | None
    allowed_token_ids: Sequence[int] | None
    truncate_prompt_tokens: int | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | None
    structured_outputs: Mapping[str, Any] | None
    return_token_ids: bool | None
    priority: int | None
    cache_salt: str | None
    stream_interval: int | None
    logprob_token_ids: Sequence[int] | None
    return_sampling_mask: bool | None
    return_routed_experts: bool | None
    kv_transfer_params: Mapping[str, Any] | None


class _TokenDetails(TypedDict, total=False):
    return_pieces: bool | None
    return_spellings: bool | None


class EncodeOptions(ModelOptions, total=False):
    add_special_tokens: bool | None
    parse_special_tokens: bool | None


class ChatOptions(_Conversation, _Generation, total=False):
    tool_choice: Literal["auto", "none", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    logprobs: bool | None
    top_logprobs: int | None
    thinking_token_budget: int | None


class CompletionOptions(_Generation, EncodeOptions, total=False):
    echo: bool | None
    logprobs: int | None
    suffix: str | None


class TokenizeOptions(EncodeOptions, _TokenDetails, total=False):
    max_tokens: int | None
    return_offsets: bool | None


class TokenizeChatOptions(_Conversation, _TokenDetails, total=False):
    return_assistant_mask: bool | None


class DetokenizeChatOptions(_Conversation, total=False):
    return_token_ids: bool | None


class DetokenizeOptions(ModelOptions, total=False):
    skip_special_tokens: bool | None
    context_token_ids: Sequence[int] | None


class _Pooling(ModelOptions, total=False):
    truncate: bool | None
    max_tokens: int | None
    priority: int | None
    cache_salt: str | None


class EmbedOptions(_Pooling, total=False):
    dimensions: int | None
    prompt_name: str | None
    add_special_tokens: bool | None


class RerankOptions(_Pooling, total=False):
    top_n: int | None
    max_document_tokens: int | None
    instruction: str | None


class ClassifyOptions(_Pooling, total=False):
    add_special_tokens: bool | None
    tools: Sequence[Mapping[str, Any] | Tool | Callable[..., Any]] | None
    add_generation_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class TranscribeOptions(ModelOptions, total=False):
    language: str | None
    translate: bool | None
    prompt: str | None
    timestamps: bool | None
    temperature: float | None
    seed: int | None
    priority: int | None
