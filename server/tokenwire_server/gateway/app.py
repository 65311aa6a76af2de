"""The ASGI application: finds a request's route, checks its key, and records the outcome."""

import asyncio
import json
import logging
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from starlette.types import Receive, Scope, Send

from tokenwire.errors import InternalError, OverloadedError, TokenwireError, UnavailableError
from tokenwire.wire.constants import SESSION_KEY
from tokenwire_server.gateway.anthropic import AnthropicApi
from tokenwire_server.gateway.audio import AudioApi
from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.errors import MethodError, NotFoundError
from tokenwire_server.gateway.http.exchange import IS_ONE_TOO_MANY, Exchange, Headers
from tokenwire_server.gateway.http.routes import Route
from tokenwire_server.gateway.openai import OpenAiApi
from tokenwire_server.gateway.openai.errors import send_error
from tokenwire_server.gateway.operations import OperationsApi
from tokenwire_server.gateway.pooling import PoolingApi
from tokenwire_server.gateway.responses import ResponsesApi, ResponseStore, open_store
from tokenwire_server.gateway.split_decode import handle_decode, is_decode
from tokenwire_server.gateway.vllm.adapters import AdaptersApi
from tokenwire_server.gateway.vllm.generate import GenerateApi
from tokenwire_server.gateway.vllm.render import RenderApi
from tokenwire_server.gateway.vllm.server_info import ServerInfoApi
from tokenwire_server.gateway.vllm.weights import WeightsApi
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.telemetry.metrics import HttpMetrics
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


class Gateway:
    def __init__(
        self,
        backend: Backend,
        metrics: HttpMetrics,
        tracer: Tracer | None = None,
        store: ResponseStore | None = None,
        *,
        budget: Budget,
        client_timeout: float,
        keyless: Collection[str] = (),
    ) -> None:
        self._budget = budget
        self._client_timeout = client_timeout
        self._backend = backend
        self._metrics = metrics
        self._tracer = tracer
        self.open_exchanges: set[Exchange] = set()
        self._routes = {
            **OpenAiApi(backend).routes(),
            **ResponsesApi(backend, store or open_store("memory")).routes(),
            **AnthropicApi(backend).routes(),
            **PoolingApi(backend).routes(),
            **AudioApi(backend).routes(),
            **AdaptersApi(backend).routes(),
            **WeightsApi(backend).routes(),
            **RenderApi(backend).routes(),
            **GenerateApi(backend).routes(),
            **ServerInfoApi(backend).routes(),
            **OperationsApi(backend, "metrics" in keyless).routes(),
            "/openapi.json": Route(self._list_routes, send_error),
        }
        for path, route in self._routes.items():
            if route.keyless_as in keyless:
                self._routes[path] = route._replace(needs_key=False)
        self._prefixes = [path for path in self._routes if path.endswith("/")]
        self._unknown = Route(self._refuse_route, send_error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send, self._budget, self._client_timeout)
        name = self._route_name(exchange.path.rstrip("/"))
        route = self._routes.get(name, self._unknown)
        span = None
        if self._tracer and scope["method"] == "POST" and route.needs_key:
            span = self._tracer.start(f"POST {name}", exchange.caller.traceparent)
            exchange.caller = replace(exchange.caller, traceparent=span.traceparent)
        self.open_exchanges.add(exchange)
        try:
            await self._dispatch(exchange, route, scope)
        except ConnectionAbortedError:
            exchange.status = 499  # nginx's status for a client that left; only metrics see it.
        except asyncio.CancelledError:  # By uvicorn, at the end of a drain.
            await route.send_error(exchange, UnavailableError("the server is shutting down"))
        except TokenwireError as error:
            exchange.caller.memory.close()  # A reader that was cut off may never take the error.
            await route.send_error(exchange, error)
        except Exception:
            log.exception(
                "Unexpected failure", extra={"fields": {"request_id": exchange.caller.request_id}}
            )
            await route.send_error(exchange, InternalError("internal error"))
        finally:
            exchange.caller.memory.close()
            self.open_exchanges.remove(exchange)
            self._metrics.http_requests[name, exchange.status] += 1
            if span:
                span.end({"http.response.status_code": exchange.status}, exchange.status >= 500)

    def _route_name(self, path: str) -> str:
        """The route's key in the table. It labels metrics, so unknown paths share one name."""
        if path in self._routes:
            return path
        return next(filter(path.startswith, self._prefixes), "other")

    async def _dispatch(self, exchange: Exchange, route: Route, scope: Scope) -> None:
        method = scope["method"]
        if route.needs_admin_key:
            self._backend.authorize_admin(exchange.caller)
        elif route.needs_key:
            self._backend.authorize(exchange.caller)
        if route.needs_key:
            exchange.confirm_uploader = partial(
                self._backend.confirm_uploader, exchange.caller, route.needs_admin_key
            )
            if form := exchange.header("endpoint-load-metrics-format"):
                exchange.more_headers = partial(self._load_header, form.upper())
        is_allowed = ("GET" if method == "HEAD" else method) in route.methods
        if not is_allowed and route is not self._unknown:
            raise MethodError(route.methods)
        if route.has_body:
            if IS_ONE_TOO_MANY in scope and not route.needs_admin_key:
                problem = "the server has as many connections as its limit on open files allows"
                raise OverloadedError(problem, retry_after=5)
            await (exchange.read_form() if route.takes_form else exchange.read_body())
            if session := exchange.body.string("session_id"):  # As in vLLM, the body's wins.
                routing = {**exchange.caller.routing_headers, SESSION_KEY: session}
                exchange.caller = replace(exchange.caller, routing_headers=routing)
            if route.generates and is_decode(exchange):
                work = handle_decode(route.handle, exchange, self._backend)
            else:
                work = route.handle(exchange)
            await exchange.until_disconnect(work)
        else:
            await route.handle(exchange)

    def _load_header(self, form: str) -> Headers:
        """ORCA's report in the two forms that `vllm serve` has."""
        if form not in ("TEXT", "JSON") or not (metrics := self._backend.load_metrics()):
            return []
        text = ", ".join(f"named_metrics.{name}={value}" for name, value in metrics.items())
        report = text if form == "TEXT" else json.dumps({"named_metrics": metrics})
        return [(b"endpoint-load-metrics", f"{form} {report}".encode())]

    async def _list_routes(self, exchange: Exchange) -> None:
        """Trainers look here for a route before they use it. It has no schemas."""
        await self._backend.confirm_key(exchange.caller)
        paths: dict[str, object] = {
            path: {method.lower(): {} for method in route.methods}
            for path, route in self._routes.items()
        }
        info = {"title": "Tokenwire", "version": "v1"}
        await exchange.respond_json({"openapi": "3.1.0", "info": info, "paths": paths})

    async def _refuse_route(self, exchange: Exchange) -> None:
        raise NotFoundError(f"there is no such route; this server has {', '.join(self._routes)}")
