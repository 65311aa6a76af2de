"""One process of `tokenwire serve`: listen, load, serve until told to stop, then drain."""

import asyncio
import gc
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack, closing
from dataclasses import dataclass

from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.background import abandon_loading, in_background
from tokenwire_server.app.serving.keys import api_keys, follow_key_file
from tokenwire_server.app.serving.listeners import grpc_listener, rest_listener
from tokenwire_server.app.serving.ports import Ports
from tokenwire_server.app.serving.process import ProcessRole, ServerPhase
from tokenwire_server.app.serving.service import make_ready, new_service, open_tracer
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.gateway import open_store
from tokenwire_server.service import ServedModel, Service, State
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    """Where a server that has become ready can be reached."""

    model: ServedModel
    grpc_address: str
    url: str
    needs_key: bool


Announce = Callable[[Listening], None]


async def serve(
    settings: ServeSettings,
    role: ProcessRole,
    ports: Ports,
    load: Callable[[], ServedModel],
    announce: Announce,
) -> None:
    """Listens before it loads, so that probes are answered meanwhile."""
    async with role.running(), AsyncExitStack() as stack:
        keys, credentials = api_keys(settings), network.server_credentials(settings)
        network.raise_open_file_limit()
        grpc_address = network.address_of(ports.grpc)
        ports.grpc.close()
        tracer = stack.enter_context(open_tracer(settings))
        service = stack.enter_context(closing(new_service(settings, keys, tracer, role)))
        if settings.api_key_file:
            stack.callback(
                asyncio.create_task(follow_key_file(settings, keys, service.keys)).cancel
            )
        store = open_store(settings.response_store, role.workers)
        async with (
            grpc_listener(service, grpc_address, credentials, settings.max_connection_age),
            rest_listener(service, ports.http, settings, store, tracer) as url,
        ):
            loading = in_background(load)
            if await network.first_of(loading, role.stop_requests.get()) == 1:
                abandon_loading()
            await make_ready(service, model := loading.result(), role, settings.adapters)
            gc.freeze()  # Later collections skip all that start-up loaded.
            if role.is_leader:
                announce(Listening(model, grpc_address, url, needs_key=bool(keys)))
            await _run_until_drained(service, settings, role)
            await role.barrier(ServerPhase.DRAINED)


async def _run_until_drained(service: Service, settings: ServeSettings, role: ProcessRole) -> None:
    """Drains at the first request to stop. Raises if the engine fails before that."""
    lifecycle, model, signals = service.lifecycle, service.model, role.stop_requests
    assert model
    failure = lifecycle.watch(model.task, settings.stall_timeout)
    if await network.first_of(signals.get(), failure, role.engine_died.wait()):
        lifecycle.enter(State.DEAD)
        await lifecycle.fail_calls()
        raise StartupError(
            "The engine has died or stopped making progress; the log above may say why."
        )
    log.info("Draining %d open calls. A second signal stops them at once.", len(lifecycle.calls))
    draining = lifecycle.drain(settings.drain_delay, settings.drain_grace)
    if await network.first_of(draining, signals.get(), role.engine_died.wait()):
        await lifecycle.drain(0, 0)
