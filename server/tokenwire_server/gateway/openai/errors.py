"""Errors in OpenAI's shape, with fields under the names that the REST caller used."""

import re

import msgspec

from tokenwire import errors
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.http.errors import status_of
from tokenwire_server.gateway.http.exchange import Exchange

_CODES: dict[type[errors.TokenwireError], str] = {
    errors.ContextLengthError: "context_length_exceeded",
    errors.UnsupportedError: "unsupported_parameter",
    errors.AuthenticationError: "invalid_api_key",
    errors.ModelNotFoundError: "model_not_found",
    errors.TooLargeError: "request_too_large",
    errors.OverloadedError: "overloaded",
    errors.UnavailableError: "unavailable",
    errors.AbortedError: "aborted",
    errors.DeadlineExceededError: "timeout",
}
_RENAMES = (
    (r"^template_options\.kwargs", "chat_template_kwargs"),
    (r"^(sampling|template_options)\.", ""),
    (r"^return_running_usage", "stream_options.continuous_usage_stats"),
    (r"^texts\[0\]", "prompt"),
    (r"^return_assistant_mask", "return_assistant_tokens_mask"),
    (r"^sequences\[0\]\.token_ids", "tokens"),
    (r"^prompts(\[\d+\])?(\.text|\.token_ids)?", r"prompt\1"),
    (r".*\.processor_options", "mm_processor_kwargs"),
    (r"(\.parts\[\d+\])\.detail", r"\1.image_url.detail"),
    (r"\.parts\b", ".content"),
    (r"^(tools\[\d+\]|.*\.tool_calls\[\d+\])\.", r"\1.function."),
)


async def send_error(exchange: Exchange, error: errors.TokenwireError) -> None:
    status, param = status_of(error), exchange.name_in_body(error.field)
    kind = "invalid_request_error" if status < 500 else "server_error"
    details = {
        "message": f"{param}: {error.problem}" if param else error.problem,
        "type": "rate_limit_error" if status == 429 else kind,
        "param": param or None,
        "code": _CODES.get(type(error)),
    }
    body = msgspec.json.encode({"error": details})
    events = exchange.failure_events
    await exchange.fail(error, body, events(details) if events else b"data: %b\n\n" % body)


def name_in_body(body: Fields, field: str) -> str:
    """The field of the body that a field of the proto request was made from."""
    if field.startswith("output_format"):
        asks = any(body.object("structured_outputs").data.values())
        return "structured_outputs" if asks or "response_format" not in body else "response_format"
    if field == "prompt_logprobs" and field not in body:  # With `echo`, it follows `logprobs`.
        return "logprobs"
    if field == "sampling.stop[0]" and isinstance(body.data.get("stop"), str):
        return "stop"
    if found := re.fullmatch(r"messages\[(\d+)\]\.reasoning", field):
        return (
            field if body.data["messages"][int(found[1])].get("reasoning") else f"{field}_content"
        )
    if field == "template_options.continue_final_message" and "continue_final_message" not in body:
        return "messages"  # Its last has Mistral's `prefix`.
    if field == "sampling.max_tokens" and "max_completion_tokens" in body:
        return "max_completion_tokens"
    if field == "sampling.logprobs" and "messages" in body:
        return "top_logprobs"
    prompt = body.data.get("prompt")
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        field = field.replace("prompts[0]", "prompts")  # Not a batch.
    for pattern, replacement in _RENAMES:
        field = re.sub(pattern, replacement, field)
    return field
