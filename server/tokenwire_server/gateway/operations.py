"""The routes for probes and monitoring."""

from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error


class OperationsApi:
    def __init__(self, backend: Backend, has_keyless_metrics: bool) -> None:
        self._backend = backend
        self._has_keyless_metrics = has_keyless_metrics

    def routes(self) -> Routes:
        return {
            "/health": Route(self._health, send_error, needs_key=False),
            "/health/live": Route(self._health, send_error, needs_key=False),
            "/ping": Route(self._health, send_error, ("GET", "POST"), needs_key=False),
            "/load": Route(self._load, send_error),
            "/metrics": Route(self._scrape, send_error, keyless_as="metrics"),
        }

    async def _health(self, exchange: Exchange) -> None:
        live, ready = await self._backend.health()
        healthy = live if "live" in exchange.path else ready
        await exchange.respond_json({"live": live, "ready": ready}, 200 if healthy else 503)

    async def _load(self, exchange: Exchange) -> None:
        await self._backend.confirm_key(exchange.caller)
        await exchange.respond_json({"server_load": await self._backend.open_generations()})

    async def _scrape(self, exchange: Exchange) -> None:
        if not self._has_keyless_metrics:
            await self._backend.confirm_key(exchange.caller)
        text = await self._backend.exposition(
            "no-cache" in (exchange.header("cache-control") or "")
        )
        await exchange.respond(200, text, b"text/plain; version=0.0.4; charset=utf-8")
