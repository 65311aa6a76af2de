"""The routes for probes and monitoring."""

from importlib.metadata import version

from tokenwire_server.gateway.backend import Backend
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.http.routes import Route, Routes
from tokenwire_server.gateway.openai.errors import send_error


class OperationsApi:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._release = version("tokenwire")

    def routes(self) -> Routes:
        return {
            "/health": Route(self._health, send_error, needs_key=False),
            "/health/live": Route(self._health, send_error, needs_key=False),
            "/ping": Route(self._health, send_error, ("GET", "POST"), needs_key=False),
            "/version": Route(self._version, send_error),
            "/load": Route(self._load, send_error),
            "/metrics": Route(self._scrape, send_error),
        }

    async def _health(self, exchange: Exchange) -> None:
        live, ready = await self._backend.health()
        healthy = live if "live" in exchange.path else ready
        await exchange.respond_json({"live": live, "ready": ready}, 200 if healthy else 503)

    async def _version(self, exchange: Exchange) -> None:
        await self._backend.confirm_key(exchange.caller)
        await exchange.respond_json({"version": self._release})

    async def _load(self, exchange: Exchange) -> None:
        await self._backend.confirm_key(exchange.caller)
        await exchange.respond_json({"server_load": await self._backend.open_generations()})

    async def _scrape(self, exchange: Exchange) -> None:
        await self._backend.confirm_key(exchange.caller)
        text = await self._backend.exposition()
        await exchange.respond(200, text, b"text/plain; version=0.0.4; charset=utf-8")
