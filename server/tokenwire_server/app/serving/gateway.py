"""`tokenwire gateway`: the REST gateway as a process of its own."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack

from tokenwire import AsyncAdmin, AsyncClient
from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.service import new_budget, open_tracer
from tokenwire_server.app.settings import GatewaySettings
from tokenwire_server.gateway import Gateway, RemoteBackend, open_store
from tokenwire_server.rpc import loop
from tokenwire_server.service.state.lifecycle import State, until_empty
from tokenwire_server.telemetry.metrics import HttpMetrics


def gateway(settings: GatewaySettings, announce: Callable[[str], None]) -> None:
    """`announce` gets the gateway's URL once it listens."""
    loop.run(_serve(settings, announce))


async def _serve(settings: GatewaySettings, announce: Callable[[str], None]) -> None:
    network.server_credentials(settings)  # Only to refuse bad TLS files.
    credentials = network.channel_credentials(settings)
    store = open_store(settings.response_store)
    signals = network.stop_requested()
    network.raise_open_file_limit()
    listener = network.listen(settings.host, settings.http_port, "--http-port")
    async with (
        AsyncExitStack() as stack,
        AsyncClient(settings.target, credentials=credentials, connections="auto") as client,
        AsyncAdmin(settings.target, credentials=credentials) as admin,
    ):
        tracer = stack.enter_context(open_tracer(settings))
        metrics, budget = HttpMetrics(), new_budget(settings)
        budget.report_to(metrics)
        backend = RemoteBackend(client, admin, metrics, settings.client_timeout)
        loop.check_grpc_patch()
        app = Gateway(
            backend,
            metrics,
            tracer,
            store,
            budget=budget,
            client_timeout=settings.client_timeout,
            keyless=settings.keyless_routes,
        )
        async with network.serving_http(app, listener, settings, grace=0.1) as url:
            announce(url)
            await signals.get()
            await network.first_of(_drain(app, backend, settings), signals.get())


async def _drain(app: Gateway, backend: RemoteBackend, settings: GatewaySettings) -> None:
    backend.state = State.LEAVING
    await asyncio.sleep(settings.drain_delay)
    backend.state = State.DRAINING
    await until_empty(app.open_exchanges, seconds=settings.drain_grace)
