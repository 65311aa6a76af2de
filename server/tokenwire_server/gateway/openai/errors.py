"""Errors in OpenAI's shape, with fields under the names that the REST caller used."""

import math
import re
from typing import Any

import msgspec

from tokenwire import errors
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway.exchange import Exchange, Headers

_HTTP: dict[type[errors.TokenwireError], tuple[int, str, str | None]] = {
    errors.InvalidRequestError: (400, "invalid_request_error", None),
    errors.ContextLengthError: (400, "invalid_request_error", "context_length_exceeded"),
    errors.UnsupportedError: (400, "invalid_request_error", "unsupported_parameter"),
    errors.AuthenticationError: (401, "invalid_request_error", "invalid_api_key"),
    errors.ModelNotFoundError: (404, "invalid_request_error", "model_not_found"),
    errors.TooLargeError: (413, "invalid_request_error", "request_too_large"),
    errors.OverloadedError: (429, "rate_limit_error", "overloaded"),
    errors.InternalError: (500, "server_error", None),
    errors.UnavailableError: (503, "server_error", "unavailable"),
    errors.DeadlineExceededError: (504, "server_error", "timeout"),
}
_RENAMES = (
    (r"^template_options\.kwargs", "chat_template_kwargs"),
    (r"^(sampling|template_options)\.", ""),
    (r"^texts\[0\]", "prompt"),
    (r"^sequences\[0\]\.token_ids", "tokens"),
    (r"^prompts(\[\d+\])?(\.text|\.token_ids)?", r"prompt\1"),
    (r"\.parts\b", ".content"),
    (r"^(tools\[\d+\]|.*\.tool_calls\[\d+\])\.", r"\1.function."),
)


def error_body(message: str, kind: str, param: str | None = None, code: str | None = None) -> bytes:
    error: dict[str, Any] = {"message": message, "type": kind, "param": param, "code": code}
    return msgspec.json.encode({"error": error})


async def send_error(exchange: Exchange, error: errors.TokenwireError) -> None:
    status, kind, code = _HTTP.get(type(error), _HTTP[errors.InternalError])
    param = _rest_name(error.field, exchange.body) if exchange.is_translated else error.field
    body = error_body(
        f"{param}: {error.problem}" if param else error.problem, kind, param or None, code
    )
    if exchange.status:  # Mid-stream. No [DONE] follows, so that it cannot pass for finished.
        exchange.status = status
        await exchange.end(b"data: %b\n\n" % body)
        return
    headers: Headers = [(b"www-authenticate", b"Bearer")] if status == 401 else []
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % math.ceil(error.retry_after)))
    await exchange.respond(status, body, headers=headers)


def _rest_name(field: str, body: Fields) -> str:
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
