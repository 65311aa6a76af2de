"""The handlers of the Responses API's routes."""

from functools import partial

from tokenwire.errors import ContextLengthError, UnavailableError, UnsupportedError
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.errors import NotFoundError
from tokenwire_server.gateway.http.event_stream import collect, stream
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.json_output import Json
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.responses.events import ResponseWriter
from tokenwire_server.gateway.responses.requests import Translation
from tokenwire_server.gateway.responses.store import ResponseStore
from tokenwire_server.gateway.responses.stored import Item, StoredResponses
from tokenwire_server.gateway.translate.counting import count_prompt

_PREFIX = "/v1/responses/"


class ResponsesApi:
    def __init__(self, backend: Backend, store: ResponseStore) -> None:
        self._backend = backend
        self._store = store

    def routes(self) -> Routes:
        post = partial(Route, send_error=send_error, methods=("POST",), has_body=True)
        return {
            "/v1/responses": post(self._create, generates=True),
            "/v1/responses/input_tokens": post(self._count),
            _PREFIX: Route(self._stored, send_error, ("GET", "DELETE")),
        }

    async def _create(self, exchange: Exchange) -> None:
        body, stored = exchange.body, StoredResponses(self._store, self._backend, exchange.caller)
        items, translation = await _translate(exchange, stored)
        writer, streams = ResponseWriter(body, translation), body.boolean("stream")
        exchange.failure_events = writer.failure
        if writer.response["store"]:  # After the reply, a server that drains would not say.
            await stored.identify_caller()
        generate = partial(self._backend.chat_stream, translation.request, exchange.caller)
        try:
            await (stream if streams else collect)(exchange, generate, writer.events)
        except ContextLengthError:
            # OpenAI reports this in the stream, and only there does Codex know it for what it is.
            if streams and not exchange.status:
                await exchange.begin_stream()
            raise
        await _save(exchange, stored, writer.response, items)
        await (
            exchange.end_stream(writer.ending())
            if streams
            else exchange.respond_json(writer.response)
        )

    async def _count(self, exchange: Exchange) -> None:
        stored = StoredResponses(self._store, self._backend, exchange.caller)
        _, translation = await _translate(exchange, stored)
        count = await count_prompt(self._backend, exchange, translation.request)
        await exchange.respond_json({"object": "response.input_tokens", "input_tokens": count})

    async def _stored(self, exchange: Exchange) -> None:
        response_id = exchange.path.removeprefix(_PREFIX).rstrip("/")
        if "/" in response_id:
            raise NotFoundError("there is no such route; a response can only be read or deleted")
        if b"stream=true" in exchange.query.lower().split(b"&"):
            raise UnsupportedError("a stored response cannot be streamed again", field="stream")
        stored = StoredResponses(self._store, self._backend, exchange.caller)
        if exchange.method == "DELETE":
            await stored.delete(response_id)
            await exchange.respond_json({"id": response_id, "object": "response", "deleted": True})
        else:
            await exchange.respond_json((await stored.load(response_id)).response)


async def _translate(exchange: Exchange, stored: StoredResponses) -> tuple[list[Item], Translation]:
    items = await stored.items(exchange.body)
    translate = partial(Translation, exchange.body, items, exchange.ignored)
    translation = await exchange.translate(translate, stored.bytes_used)
    exchange.name_in_body = translation.builder.name_in_body
    return items, translation


async def _save(
    exchange: Exchange, stored: StoredResponses, response: Json, items: list[Item]
) -> None:
    """A store that is down fails only a call that asked for it. Others say `store: false`."""
    is_asked = exchange.body.boolean("store")
    try:
        response["store"] = response["store"] and await stored.save(response, items)
    except UnavailableError:
        response["store"] = False
        if is_asked:
            raise
    if is_asked and not response["store"]:
        exchange.ignored.add("store")
