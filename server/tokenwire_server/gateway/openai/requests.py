"""OpenAI's and vLLM's request bodies as proto requests.

`tokenwire.wire` reads the fields that the Python client has too. This adds those that only REST
has, refuses the unsupported ones, and notes the ignored ones.
"""

from typing import Any, NamedTuple

from tokenwire.errors import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.conversation_pb2 import Message
from tokenwire.v1.generation_pb2 import SamplingParams
from tokenwire.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    TokenSequence,
)
from tokenwire.wire import requests
from tokenwire.wire.fields import Fields, as_list, as_token_ids
from tokenwire.wire.messages import (
    MESSAGE_KEYS,
    add_processor_options,
    fill_message,
    read_sampled_ids,
)
from tokenwire_server.gateway.http.ignored import Ignored, refuse_unsupported

# Fields of OpenAI's and vLLM's that would change the answer, each with the value that would not.
UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("best_of", "length_penalty"), 1),
    "modalities": ["text"],
    "function_call": "none",
    **dict.fromkeys(
        (
            *("audio", "functions", "web_search_options"),
            *("use_beam_search", "bad_words"),
            *("chat_template", "documents", "prompt_embeds", "logits_processors", "watermarking"),
            *("return_token_offsets", "ec_transfer_params"),
            *("return_prompt_text", "repetition_detection", "vllm_xargs"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        )
    ),
}
_UNSUPPORTED_IN_CHAT = UNSUPPORTED | dict.fromkeys(("echo", "suffix", "add_special_tokens"))
# Only /inference/v1/generate has a place for these in its reply.
_ONLY_FOR_IDS_ALONE = dict.fromkeys(("return_sampling_mask", "return_routed_experts"))
_ONLY_FOR_GENERATING = dict.fromkeys(("truncate_prompt_tokens", "prompt_logprobs", "suffix"))
SAMPLING_FIELDS = [field.name for field in SamplingParams.DESCRIPTOR.fields]
_READ_BY_BOTH = {
    *UNSUPPORTED,
    *SAMPLING_FIELDS,
    *("kv_transfer_params", "session_id", "return_tokens_as_token_ids"),
    *("model", "stream", "stream_options", "max_completion_tokens", "random_seed"),
    *("response_format", "structured_outputs", "return_token_ids", "priority", "cache_salt"),
    *("truncate_prompt_tokens", "truncation_side", "prompt_logprobs", "stream_interval"),
}
_IDS = "assistant_token_ids"
CONVERSATION = {
    *("model", "messages", "tools", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "require_token_reuse", "cache_salt"),
    *(_IDS, "mm_processor_kwargs"),
}
_READ_BY_CHAT = {
    *_READ_BY_BOTH,
    *CONVERSATION,
    *("tool_choice", "parallel_tool_calls", "top_logprobs", "include_reasoning"),
    "thinking_token_budget",
}
_TOKENIZING = {"model", "prompt", "add_special_tokens", "parse_special_tokens"}
_READ_BY_COMPLETIONS = {*_READ_BY_BOTH, *_TOKENIZING, "echo", "suffix"}
_READ_IN_MESSAGES = MESSAGE_KEYS | {"prefix"}
_MASK = "return_assistant_tokens_mask"
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions alone.


class Streaming(NamedTuple):
    on: bool
    include_usage: bool


def streaming(body: Fields, ignored: Ignored) -> Streaming:
    options = body.object("stream_options")
    if options.data and not body.boolean("stream"):
        raise InvalidRequestError("needs stream to be true", field="stream_options")
    ignored.add_others(options, ("include_usage", "continuous_usage_stats"))
    return Streaming(bool(body.boolean("stream")), bool(options.boolean("include_usage")))


def chat(body: Fields, ignored: Ignored) -> ChatRequest:
    refuse_unsupported(body, _UNSUPPORTED_IN_CHAT)
    _check_truncation(body)
    refuse_unsupported(body, _ONLY_FOR_IDS_ALONE)
    request = requests.chat_request(_without_messages(body))
    request.return_running_usage = _wants_running_usage(body)
    _add_conversation(request, body, ignored)
    ignored.add_others(body, _READ_BY_CHAT)
    return request


def completion(body: Fields, ignored: Ignored) -> CompletionRequest:
    request = _completion(body, ignored)
    if not request.suffix:
        request.ClearField("suffix")
    if not request.sampling.HasField("max_tokens"):
        request.sampling.max_tokens = _DEFAULT_COMPLETION_TOKENS
    return request


def fill_in_the_middle(body: Fields, ignored: Ignored) -> CompletionRequest:
    """Mistral's route, which always infills: a missing suffix counts as an empty one."""
    scores = ("logprobs", "prompt_logprobs", "logprob_token_ids")
    refuse_unsupported(body, dict.fromkeys((*scores, "return_token_ids", "kv_transfer_params")))
    request = _completion(body, ignored)
    request.suffix = body.string("suffix") or ""
    return request


def conversation(body: Fields, ignored: Ignored) -> TokenizeChatRequest:
    chat = requests.tokenize_chat_request(_without_messages(body))
    _add_conversation(chat, body, ignored)
    return chat


def tokenize(body: Fields, ignored: Ignored) -> TokenizeRequest | TokenizeChatRequest:
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequestError("give either prompt or messages", field="prompt")
    spellings = body.boolean("return_token_strs")
    read = CONVERSATION if "messages" in body else _TOKENIZING
    ignored.add_others(body, {*read, "return_token_strs", _MASK})
    if "messages" in body:
        refuse_unsupported(body, _UNSUPPORTED_IN_CHAT | _ONLY_FOR_GENERATING)
        chat = conversation(body, ignored)
        chat.count_only, chat.return_pieces, chat.return_spellings = False, False, bool(spellings)
        chat.return_assistant_mask = bool(body.boolean(_MASK))
        return chat
    if body.boolean(_MASK):
        raise InvalidRequestError("needs messages, not a prompt", field=_MASK)
    refuse_unsupported(body, UNSUPPORTED | dict.fromkeys(("truncate_prompt_tokens", "suffix")))
    return TokenizeRequest(
        model=body.string("model"),
        texts=[body.string("prompt") or ""],
        add_special_tokens=body.boolean("add_special_tokens"),
        parse_special_tokens=body.boolean("parse_special_tokens"),
        return_spellings=spellings,
    )


def detokenize(body: Fields, ignored: Ignored) -> DetokenizeRequest:
    ignored.add_others(body, ("model", "tokens", "skip_special_tokens"))
    return DetokenizeRequest(
        model=body.string("model"),
        sequences=[TokenSequence(token_ids=body.require("tokens").token_ids("tokens"))],
        skip_special_tokens=body.boolean("skip_special_tokens"),
    )


def prefix(body: Fields) -> bool:
    """Whether the last message has Mistral's flag that asks the model to continue it."""
    messages = body.data["messages"]
    path = f"messages[{len(messages) - 1}]"
    return bool(messages and Fields(messages[-1], path).boolean("prefix"))


def _completion(body: Fields, ignored: Ignored) -> CompletionRequest:
    refuse_unsupported(
        body, UNSUPPORTED | {"thinking_token_budget": -1, "mm_processor_kwargs": None}
    )
    _check_truncation(body)
    refuse_unsupported(body, _ONLY_FOR_IDS_ALONE)
    request = requests.completion_request(body)
    request.return_running_usage = _wants_running_usage(body)
    ignored.add_others(body, _READ_BY_COMPLETIONS)
    return request


def _check_truncation(body: Fields) -> None:
    if "truncate_prompt_tokens" in body:
        refuse_unsupported(body, {"truncation_side": "left"})


def _wants_running_usage(body: Fields) -> bool:
    return bool(body.object("stream_options").boolean("continuous_usage_stats"))


def _without_messages(body: Fields) -> Fields:
    """`_add_conversation` writes the messages straight into the request, which saves a copy."""
    return Fields({**body.require("messages").data, "messages": []})


def _add_conversation(
    request: ChatRequest | TokenizeChatRequest, body: Fields, ignored: Ignored
) -> None:
    options, messages = request.template_options, as_list(body.data["messages"], "messages")
    add_message = request.messages.add
    for index, message in enumerate(messages):
        fields = Fields(message, f"messages[{index}]")
        fill_message(add_message(), fields)
        if "prefix" in message and index < len(messages) - 1 and fields.boolean("prefix"):
            raise InvalidRequestError("is only for the last message", field=fields.path("prefix"))
        if not _READ_IN_MESSAGES.issuperset(message):
            ignored.add_others(fields, _READ_IN_MESSAGES)
        if isinstance(message.get("content"), list):
            for part, path in fields.items("content"):
                if isinstance(part, dict):
                    _note_ignored_in_part(Fields(part, path), ignored)
    _add_sampled_ids(request, body)
    add_processor_options(request.messages, body)
    options.reasoning_effort_is_hint = options.HasField("reasoning_effort")
    options.continue_final_message |= prefix(body)
    for tool in (Fields(*item) for item in body.items("tools")):
        ignored.add_others(tool, ("type", "function"))
        ignored.add_others(tool.object("function"), ("name", "description", "parameters", "strict"))


def _add_sampled_ids(request: ChatRequest | TokenizeChatRequest, body: Fields) -> None:
    """Routers write messages anew without their ids, but pass on a field at the top level."""
    if _IDS not in body and not request.template_options.require_token_reuse:
        return
    turns = [message for message in request.messages if message.role == "assistant"]
    if _IDS not in body:
        if turns and not any(turn.token_ids for turn in turns):
            raise InvalidRequestError(
                "is set, and no assistant message has token_ids. If a router drops them, send "
                f"them in {_IDS}, with null for a turn that was not sampled",
                field="require_token_reuse",
            )
        return
    if len(entries := [*body.items(_IDS)]) != len(turns):
        problem = f"has {len(entries)} entries, and there are {len(turns)} assistant messages"
        raise InvalidRequestError(problem, field=_IDS)
    for turn, (entry, path) in zip(turns, entries, strict=True):
        if entry is None:
            continue
        sampled = Message()
        if isinstance(entry, dict):
            read_sampled_ids(Fields(entry, path), sampled)
        else:
            sampled.token_ids[:] = as_token_ids(entry, path)
        if sampled.token_ids:
            turn.ClearField("token_ids")
            turn.MergeFrom(sampled)
        elif request.template_options.require_token_reuse:
            problem = "has no ids, and require_token_reuse is set. Give null if it was not sampled"
            raise InvalidRequestError(problem, field=path)


def _note_ignored_in_part(part: Fields, ignored: Ignored) -> None:
    if part.data["type"] != "image_url":
        ignored.add_others(part, ("type", "text", "refusal", "thinking", "closed"))
        return
    ignored.add_others(part, ("type", "image_url"))
    if isinstance(part.data["image_url"], dict):
        ignored.add_others(part.object("image_url"), ("url", "detail"))
