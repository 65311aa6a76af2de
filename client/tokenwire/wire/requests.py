"""OpenAI-style request fields to proto requests, for the client and the gateway alike.

Only types are checked here. The server checks the values, and fills in the defaults.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from tokenwire.errors import InvalidRequestError, UnsupportedError
from tokenwire.v1.chat_pb2 import ChatRequest, ToolChoice
from tokenwire.v1.completion_pb2 import CompletionRequest, Prompt
from tokenwire.v1.conversation_pb2 import TemplateOptions
from tokenwire.v1.generation_pb2 import OutputFormat, SamplingParams, TextChoice
from tokenwire.v1.tokenizer_pb2 import DetokenizeChatRequest, TokenizeChatRequest, TokenizeRequest
from tokenwire.wire.fields import Fields, as_integer, as_list, as_number, as_string, as_token_ids
from tokenwire.wire.messages import add_processor_options, function_of, read_message, read_tool

_TOOL_MODES = {
    "auto": ToolChoice.MODE_AUTO,
    "none": ToolChoice.MODE_NONE,
    "required": ToolChoice.MODE_REQUIRED,
    "any": ToolChoice.MODE_REQUIRED,  # Mistral's word for it.
}


def chat_request(body: Fields) -> ChatRequest:
    top_logprobs = body.integer("top_logprobs")
    if top_logprobs and not body.boolean("logprobs"):
        raise InvalidRequestError("needs logprobs to be true", field="top_logprobs")
    return ChatRequest(
        **_conversation(body),
        **_generation(body),
        sampling=sampling_params(body, (top_logprobs or 0) if body.boolean("logprobs") else None),
        tool_choice=_tool_choice(body),
        parallel_tool_calls=body.boolean("parallel_tool_calls"),
        prompt_logprobs=body.integer("prompt_logprobs"),
        thinking_token_budget=body.integer("thinking_token_budget"),
    )


def completion_request(body: Fields) -> CompletionRequest:
    logprobs, echo = body.integer("logprobs"), body.boolean("echo")
    prompt_logprobs = body.integer("prompt_logprobs")
    return CompletionRequest(
        **_generation(body),
        model=body.string("model"),
        prompts=read_prompts(body, "prompt"),
        cache_salt=body.string("cache_salt"),
        sampling=sampling_params(body, logprobs),
        add_special_tokens=body.boolean("add_special_tokens"),
        parse_special_tokens=body.boolean("parse_special_tokens"),
        echo=echo,
        suffix=body.string("suffix"),
        prompt_logprobs=logprobs if echo and prompt_logprobs is None else prompt_logprobs,
    )


def tokenize_request(body: Fields, texts: list[str]) -> TokenizeRequest:
    return TokenizeRequest(
        **_token_details(body),
        model=body.string("model"),
        texts=texts,
        add_special_tokens=body.boolean("add_special_tokens"),
        parse_special_tokens=body.boolean("parse_special_tokens"),
        max_tokens=body.integer("max_tokens"),
        return_offsets=body.boolean("return_offsets"),
    )


def tokenize_chat_request(body: Fields) -> TokenizeChatRequest:
    return TokenizeChatRequest(
        **_conversation(body),
        **_token_details(body),
        return_assistant_mask=body.boolean("return_assistant_mask"),
    )


def detokenize_chat_request(body: Fields) -> DetokenizeChatRequest:
    return DetokenizeChatRequest(
        **_conversation(body),
        token_ids=body.token_ids("token_ids"),
        return_token_ids=body.boolean("return_token_ids"),
    )


def sampling_params(body: Fields, logprobs: int | None = None) -> SamplingParams:
    limit = "max_completion_tokens" if "max_completion_tokens" in body else "max_tokens"
    if (allowed := body.token_ids("allowed_token_ids")) == []:
        raise InvalidRequestError("must not be empty", field="allowed_token_ids")
    return SamplingParams(
        temperature=body.number("temperature"),
        top_p=body.number("top_p"),
        top_k=body.integer("top_k"),
        min_p=body.number("min_p"),
        seed=body.integer("seed" if "seed" in body else "random_seed", bits=64),
        presence_penalty=body.number("presence_penalty"),
        frequency_penalty=body.number("frequency_penalty"),
        repetition_penalty=body.number("repetition_penalty"),
        logit_bias=_logit_bias(body.object("logit_bias")),
        max_tokens=body.integer(limit),
        min_tokens=body.integer("min_tokens"),
        stop=body.strings("stop"),
        stop_token_ids=body.token_ids("stop_token_ids"),
        include_stop_str_in_output=body.boolean("include_stop_str_in_output"),
        ignore_eos=body.boolean("ignore_eos"),
        skip_special_tokens=body.boolean("skip_special_tokens"),
        n=body.integer("n"),
        logprobs=logprobs,
        allowed_token_ids=allowed,
        logprob_token_ids=body.token_ids("logprob_token_ids"),
        return_sampling_mask=body.boolean("return_sampling_mask"),
        return_routed_experts=body.boolean("return_routed_experts"),
    )


def _conversation(body: Fields) -> dict[str, Any]:
    messages = [read_message(*item) for item in body.require("messages").items("messages")]
    if "mm_processor_kwargs" in body:  # The caller's own protos must stay as they are.
        add_processor_options(messages := deepcopy(messages), body)
    return {
        "model": body.string("model"),
        "messages": messages,
        "tools": [read_tool(*item) for item in body.items("tools")],
        "cache_salt": body.string("cache_salt"),
        "template_options": TemplateOptions(
            add_generation_prompt=body.boolean("add_generation_prompt"),
            continue_final_message=body.boolean("continue_final_message"),
            kwargs=body.json_text("chat_template_kwargs"),
            reasoning_effort=body.string("reasoning_effort"),
            require_token_reuse=body.boolean("require_token_reuse"),
        ),
    }


def _generation(body: Fields) -> dict[str, Any]:
    return {
        "return_token_ids": body.boolean("return_token_ids"),
        "output_format": _output_format(body),
        "priority": body.integer("priority"),
        "kv_transfer_params": kv_transfer_params(body),
        "stream_interval": body.integer("stream_interval"),
        "truncate_prompt_tokens": body.integer("truncate_prompt_tokens"),
    }


def kv_transfer_params(body: Fields) -> str | None:
    return body.json_text("kv_transfer_params") if body.data.get("kv_transfer_params") else None


def _token_details(body: Fields) -> dict[str, Any]:
    return {key: body.boolean(key) for key in ("count_only", "return_pieces", "return_spellings")}


def _logit_bias(bias: Fields) -> dict[int, float]:
    result = {}
    for key, value in bias.data.items():
        try:
            token_id = as_integer(int(key), "logit_bias")
        except (TypeError, ValueError):
            problem = f"keys must be token ids, not {str(key)[:40]!r}"
            raise InvalidRequestError(problem, field="logit_bias") from None
        result[token_id] = as_number(value, f"logit_bias[{token_id}]")
    return result


def read_prompts(body: Fields, key: str) -> list[Prompt]:
    """Reads a text, a list of ids, or a list of either."""
    if isinstance(prompt := body.require(key).data[key], str):
        return [Prompt(text=as_string(prompt, key))]
    batch = as_list(prompt, key)
    if batch and not hasattr(batch[0], "__len__"):
        return [Prompt(token_ids=as_token_ids(batch, key))]
    return [
        Prompt(text=as_string(item, f"{key}[{index}]"))
        if isinstance(item, str)
        else Prompt(token_ids=as_token_ids(item, f"{key}[{index}]"))
        for index, item in enumerate(batch)
    ]


def _tool_choice(body: Fields) -> ToolChoice | None:
    choice = body.data.get("tool_choice")
    if choice is None:
        return None
    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        allowed = body.object("tool_choice").require("allowed_tools").object("allowed_tools")
        names = [function_of(Fields(*item)).string("name") or "" for item in allowed.items("tools")]
        return allowed_tools(allowed, names)
    if not isinstance(choice, str):
        return ToolChoice(name=function_of(body.object("tool_choice")).string("name"))
    if choice not in _TOOL_MODES:
        problem = f"must be 'auto', 'none', 'required' or a function, not {choice[:40]!r}"
        raise InvalidRequestError(problem, field="tool_choice")
    return ToolChoice(mode=_TOOL_MODES[choice])


def allowed_tools(choice: Fields, names: list[str]) -> ToolChoice:
    """`choice` has the mode in which the named tools may be called."""
    if (mode := choice.string("mode") or "auto") not in ("auto", "required"):
        problem = f"must be 'auto' or 'required', not {mode[:40]!r}"
        raise InvalidRequestError(problem, field=choice.path("mode"))
    if not names and mode == "required":
        raise InvalidRequestError("has no tool that can be called", field=choice.path("tools"))
    return ToolChoice(mode=_TOOL_MODES[mode if names else "none"], allowed_names=names)


def _output_format(body: Fields) -> OutputFormat | None:
    if "response_format" not in body and "structured_outputs" not in body:
        return None
    shapes = body.object("structured_outputs")
    for key, value in shapes.data.items():
        if value and key not in ("json", "json_object", "regex", "choice", "grammar"):
            raise UnsupportedError("is not supported", field=shapes.path(key))
    candidates = [
        _response_format(body.object("response_format")),
        OutputFormat(json_schema=shapes.json_text("json")),
        OutputFormat(json_object=shapes.boolean("json_object") or None),
        OutputFormat(regex=shapes.string("regex")),
        OutputFormat(grammar=shapes.string("grammar")),
    ]
    if "choice" in shapes:
        candidates.append(OutputFormat(choice=TextChoice(options=shapes.strings("choice"))))
    chosen = [shape for shape in candidates if shape.WhichOneof("kind")]
    if len(chosen) > 1:
        problem = f"asks for {len(chosen)} shapes, counting response_format; give one"
        raise InvalidRequestError(problem, field="structured_outputs")
    return chosen[0] if chosen else None


def _response_format(shape: Fields) -> OutputFormat:
    match shape.required_string("type") if shape.data else "text":
        case "text":
            return OutputFormat()
        case "json_object":
            return OutputFormat(json_object=True)
        case "json_schema":
            wrapper = shape.require("json_schema").object("json_schema")
            return OutputFormat(json_schema=wrapper.require("schema").json_text("schema"))
        case other:
            problem = f"must be 'text', 'json_object' or 'json_schema', not {str(other)[:40]!r}"
            raise UnsupportedError(problem, field=shape.path("type"))
