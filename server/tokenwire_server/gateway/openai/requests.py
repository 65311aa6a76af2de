"""What a REST body can say beyond the fields that the client's readers share with it."""

from typing import Any, NamedTuple

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.v1.completion_pb2 import CompletionRequest
from tokenwire.v1.tokenizer_pb2 import (
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeRequest,
    TokenSequence,
)
from tokenwire.wire import requests
from tokenwire.wire.fields import Fields

# Fields of OpenAI's and vLLM's that would change the answer, each with the value that would not.
_UNSUPPORTED: dict[str, Any] = {
    **dict.fromkeys(("best_of", "length_penalty"), 1),
    "modalities": ["text"],
    "include_reasoning": True,
    "function_call": "none",
    "verbosity": "medium",
    **dict.fromkeys(
        (
            *("audio", "functions", "web_search_options", "suffix"),
            *("use_beam_search", "bad_words", "truncate_prompt_tokens", "thinking_token_budget"),
            *("chat_template", "documents", "prompt_embeds", "logits_processors", "watermarking"),
            *("logprob_token_ids", "return_tokens_as_token_ids", "return_token_offsets"),
            *("return_prompt_text", "repetition_detection", "vllm_xargs", "mm_processor_kwargs"),
            *("kv_transfer_params", "ec_transfer_params"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        )
    ),
}
_UNSUPPORTED_IN_CHAT = _UNSUPPORTED | dict.fromkeys(
    ("echo", "prompt_logprobs", "add_special_tokens")
)
_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions alone.


class Streaming(NamedTuple):
    on: bool
    include_usage: bool


def streaming(body: Fields) -> Streaming:
    options = body.object("stream_options")
    if options.data and not body.boolean("stream"):
        raise InvalidRequestError("needs stream to be true", field="stream_options")
    if options.boolean("continuous_usage_stats"):
        raise UnsupportedError("is not supported", field=options.path("continuous_usage_stats"))
    return Streaming(bool(body.boolean("stream")), bool(options.boolean("include_usage")))


def chat(body: Fields) -> ChatRequest:
    _refuse_unsupported(body, _UNSUPPORTED_IN_CHAT)
    return requests.chat_request(body)


def completion(body: Fields) -> CompletionRequest:
    _refuse_unsupported(body, _UNSUPPORTED)
    request = requests.completion_request(body)
    if not request.sampling.HasField("max_tokens"):
        request.sampling.max_tokens = _DEFAULT_COMPLETION_TOKENS
    return request


def tokenize(body: Fields) -> TokenizeRequest | TokenizeChatRequest:
    if ("prompt" in body) == ("messages" in body):
        raise InvalidRequestError("give either prompt or messages", field="prompt")
    spellings = body.boolean("return_token_strs")
    if "messages" in body:
        _refuse_unsupported(body, _UNSUPPORTED_IN_CHAT)
        chat = requests.tokenize_chat_request(body)
        chat.count_only, chat.return_pieces, chat.return_spellings = False, False, bool(spellings)
        return chat
    _refuse_unsupported(body, _UNSUPPORTED)
    return TokenizeRequest(
        model=body.string("model"),
        texts=[body.string("prompt") or ""],
        add_special_tokens=body.boolean("add_special_tokens"),
        parse_special_tokens=body.boolean("parse_special_tokens"),
        return_spellings=spellings,
    )


def detokenize(body: Fields) -> DetokenizeRequest:
    return DetokenizeRequest(
        model=body.string("model"),
        sequences=[TokenSequence(token_ids=body.require("tokens").token_ids("tokens"))],
        skip_special_tokens=body.boolean("skip_special_tokens"),
    )


def _refuse_unsupported(body: Fields, neutral: dict[str, Any]) -> None:
    for key in sorted(neutral.keys() & body.data.keys()):
        value = body.data[key]
        is_empty = value is False or value in ([], {}, "")
        if value is not None and value != neutral[key] and not (is_empty and neutral[key] is None):
            raise UnsupportedError("is not supported", field=key)
