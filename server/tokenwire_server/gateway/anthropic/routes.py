"""The handlers of the Messages API's routes, and its errors."""

from functools import partial

import msgspec

from tokenwire.errors import ContextLengthError, TokenwireError
from tokenwire_server.gateway.anthropic.events import MessageWriter
from tokenwire_server.gateway.anthropic.requests import Translation
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http import errors
from tokenwire_server.gateway.http.event_stream import collect, stream
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.json_output import named_event
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.translate.counting import count_prompt

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    404: "not_found_error",
    405: "invalid_request_error",
    413: "request_too_large",
    415: "invalid_request_error",
    429: "rate_limit_error",
    504: "timeout_error",
}


class AnthropicApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def routes(self) -> Routes:
        post = partial(Route, send_error=_send_error, methods=("POST",), has_body=True)
        return {
            "/v1/messages": post(self._create, generates=True),
            "/v1/messages/count_tokens": post(self._count),
        }

    async def _create(self, exchange: Exchange) -> None:
        streams = exchange.body.require("max_tokens").boolean("stream")
        translation = await _translate(exchange)
        writer = MessageWriter(translation)
        generate = partial(self._backend.chat_stream, translation.request, exchange.caller)
        if streams:
            await stream(exchange, generate, writer.events, reads_every_usage=False)
            await exchange.end_stream(writer.ending())
        else:
            await collect(exchange, generate, writer.events)
            await exchange.respond_json(writer.message())

    async def _count(self, exchange: Exchange) -> None:
        chat = (await _translate(exchange)).request
        count = await count_prompt(self._backend, exchange, chat)
        await exchange.respond_json({"input_tokens": count})


async def _translate(exchange: Exchange) -> Translation:
    translation = await exchange.translate(partial(Translation, exchange.body, exchange.ignored))
    exchange.name_in_body = translation.builder.name_in_body
    return translation


async def _send_error(exchange: Exchange, error: TokenwireError) -> None:
    field = exchange.name_in_body(error.field)
    message = f"{field}: {error.problem}" if field else error.problem
    if isinstance(error, ContextLengthError):  # By these words, clients know to shorten the chat.
        prompt, context = error.numbers["prompt_tokens"], error.numbers["context_length"]
        message = f"prompt is too long: {prompt} tokens > {context - 1} maximum"
    details = {"type": _ERROR_TYPES.get(errors.status_of(error), "api_error"), "message": message}
    body = {"type": "error", "error": details, "request_id": exchange.caller.request_id}
    await exchange.fail(error, msgspec.json.encode(body), named_event(body))
