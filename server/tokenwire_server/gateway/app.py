"""The routes, as an ASGI application."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from starlette.types import Receive, Scope, Send

from tokenwire.errors import InternalError, TokenwireError, UnavailableError
from tokenwire.v1.model_pb2 import GetModelRequest, Model
from tokenwire.v1.tokenizer_pb2 import TokenizeRequest
from tokenwire.wire.fields import Fields
from tokenwire_server.gateway import chat, requests
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.completions import CompletionWriter
from tokenwire_server.gateway.errors import error_body, send_error
from tokenwire_server.gateway.exchange import Exchange
from tokenwire_server.telemetry.metrics import HttpMetrics
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)

_Request = TypeVar("_Request")
_Handler = Callable[[Exchange], Coroutine[Any, Any, None]]
_LARGE_BODY = 256 << 10
_MODEL_PREFIX = "/v1/models/"


class Gateway:
    def __init__(
        self, backend: Backend, metrics: HttpMetrics, tracer: Tracer | None = None
    ) -> None:
        self._backend = backend
        self._metrics = metrics
        self._tracer = tracer
        self.open_exchanges: set[Exchange] = set()
        self._created = int(time.time())
        self._routes: dict[str, tuple[str, _Handler]] = {
            "/v1/chat/completions": ("POST", self._chat),
            "/v1/completions": ("POST", self._complete),
            "/v1/models": ("GET", self._models),
            _MODEL_PREFIX: ("GET", self._model),
            "/tokenize": ("POST", self._tokenize),
            "/detokenize": ("POST", self._detokenize),
            "/health": ("GET", self._health),
            "/health/live": ("GET", self._health),
            "/metrics": ("GET", self._scrape),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        path = exchange.path.rstrip("/")
        route = _MODEL_PREFIX if path.startswith(_MODEL_PREFIX) else path
        route = route if route in self._routes else "other"
        span = None
        if self._tracer and scope["method"] == "POST":
            span = self._tracer.start(f"POST {route}", exchange.caller.traceparent)
            exchange.caller.traceparent = span.traceparent
        self.open_exchanges.add(exchange)
        try:
            await self._dispatch(exchange, route, scope["method"])
        except ConnectionAbortedError:
            exchange.status = 499  # nginx's status for a client that left; only metrics see it.
        except asyncio.CancelledError:  # By uvicorn, once a drain's grace has run out.
            await send_error(exchange, UnavailableError("the server is shutting down"))
        except TokenwireError as error:
            await send_error(exchange, error)
        except Exception:
            log.exception(
                "Unexpected failure", extra={"fields": {"request_id": exchange.caller.request_id}}
            )
            await send_error(exchange, InternalError("internal error"))
        finally:
            self.open_exchanges.remove(exchange)
            self._metrics.http_requests[route, exchange.status] += 1
            if span:
                span.end({"http.response.status_code": exchange.status}, exchange.status >= 500)

    async def _dispatch(self, exchange: Exchange, route: str, method: str) -> None:
        if not route.startswith("/health"):
            self._backend.authorize(exchange.caller)
        if route not in self._routes:
            problem = f"there is no such route; this server has {', '.join(self._routes)}"
            await exchange.respond(404, error_body(problem, "invalid_request_error"))
            return
        allowed, handler = self._routes[route]
        if method != allowed and (method, allowed) != ("HEAD", "GET"):
            body = error_body(f"this route takes {allowed}", "invalid_request_error")
            await exchange.respond(405, body, headers=[(b"allow", allowed.encode())])
        elif method == "POST":
            await exchange.read_body()
            await exchange.until_disconnect(handler(exchange))
        else:
            await handler(exchange)

    async def _chat(self, exchange: Exchange) -> None:
        stream = requests.streaming(exchange.body)
        request = await _read(exchange, requests.chat)
        if stream.on:
            chunks = self._backend.chat_stream(request, exchange.caller)
            await exchange.stream(chunks, chat.EventWriter(request, stream.include_usage).events)
        else:
            await _answer(exchange, chat.reply, await self._backend.chat(request, exchange.caller))

    async def _complete(self, exchange: Exchange) -> None:
        stream = requests.streaming(exchange.body)
        request = await _read(exchange, requests.completion)
        writer = CompletionWriter(request, "prompt_logprobs" in exchange.body, stream.include_usage)
        if stream.on:
            chunks = self._backend.complete_stream(request, exchange.caller)
            await exchange.stream(chunks, writer.events)
        else:
            await _answer(
                exchange, writer.reply, await self._backend.complete(request, exchange.caller)
            )

    async def _tokenize(self, exchange: Exchange) -> None:
        request = await _read(exchange, requests.tokenize)
        if isinstance(request, TokenizeRequest):
            result = (await self._backend.tokenize(request, exchange.caller)).results[0]
        else:
            result = (await self._backend.tokenize_chat(request, exchange.caller)).result
        model = await self._backend.get_model(GetModelRequest(), exchange.caller)
        await exchange.respond_json(
            {
                "count": result.count,
                "max_model_len": model.context_length or None,
                "tokens": result.token_ids[:],
                "token_strs": result.spellings[:] if request.return_spellings else None,
            }
        )

    async def _detokenize(self, exchange: Exchange) -> None:
        request = await _read(exchange, requests.detokenize)
        response = await self._backend.detokenize(request, exchange.caller)
        await exchange.respond_json({"prompt": response.texts[0]})

    async def _models(self, exchange: Exchange) -> None:
        model = await self._backend.get_model(GetModelRequest(), exchange.caller)
        await exchange.respond_json({"object": "list", "data": [self._card(model)]})

    async def _model(self, exchange: Exchange) -> None:
        request = GetModelRequest(model=exchange.path.removeprefix(_MODEL_PREFIX))
        await exchange.respond_json(
            self._card(await self._backend.get_model(request, exchange.caller))
        )

    def _card(self, model: Model) -> dict[str, Any]:
        return {
            "id": model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "tokenwire",
            "max_model_len": model.context_length or None,
        }

    async def _health(self, exchange: Exchange) -> None:
        live, ready = await self._backend.health()
        healthy = live if "live" in exchange.path else ready
        await exchange.respond_json({"live": live, "ready": ready}, 200 if healthy else 503)

    async def _scrape(self, exchange: Exchange) -> None:
        await self._backend.authorize_metrics(exchange.caller)
        text = await asyncio.to_thread(self._metrics.exposition)
        await exchange.respond(200, text, b"text/plain; version=0.0.4; charset=utf-8")


async def _read(exchange: Exchange, reader: Callable[[Fields], _Request]) -> _Request:
    if exchange.size > _LARGE_BODY:
        return await asyncio.to_thread(reader, exchange.body)
    return reader(exchange.body)


async def _answer(exchange: Exchange, write: Callable[[Any], object], response: Any) -> None:
    is_large = response.ByteSize() > _LARGE_BODY
    await exchange.respond_json(
        await asyncio.to_thread(write, response) if is_large else write(response)
    )
