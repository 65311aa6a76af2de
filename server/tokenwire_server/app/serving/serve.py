"""One process of `tokenwire serve`: listen, load, serve until told to stop, then drain."""

import gc
import logging
from collections.abc import Callable
from dataclasses import dataclass

from tokenwire.errors import TokenwireError
from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.background import abandon_loading, in_background
from tokenwire_server.app.serving.keys import admin_keys, api_keys
from tokenwire_server.app.serving.process import Post
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.gateway import Gateway, open_store
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.rpc import loop, make_server
from tokenwire_server.service import ServedModel, Service, State
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    """Where a server that has become ready can be reached."""

    model: ServedModel
    grpc_address: str
    url: str
    needs_key: bool


Announce = Callable[[Listening], None]


def serve_at(
    post: Post, settings: ServeSettings, load: Callable[[], ServedModel], announce: Announce
) -> None:
    async def main() -> None:
        async with post.manned():
            await _serve(post, settings, load, announce)

    loop.run(main())


async def _serve(
    post: Post, settings: ServeSettings, load: Callable[[], ServedModel], announce: Announce
) -> None:
    keys, credentials = api_keys(settings), network.server_credentials(settings)
    network.raise_open_file_limit()
    http_listener = post.ports.http
    with post.ports.grpc as trial:
        grpc_address = network.address_of(trial)
    tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
    service = Service(
        model_name=settings.names[0],
        api_keys=keys,
        admin_keys=admin_keys(settings, keys),
        max_sequences=settings.max_sequences,
        tracer=tracer,
        media_domains=settings.allowed_media_domains or (),
        budget=Budget(settings.memory_budget_mib << 20, post.workers),
        workers=post.workers,
        client_timeout=settings.client_timeout,
    )
    store = open_store(settings.response_store, settings.workers)
    rpc = make_server(service, settings.max_connection_age)
    if credentials:
        rpc.add_secure_port(grpc_address, credentials)
    else:
        rpc.add_insecure_port(grpc_address)
    await rpc.start()
    loop.check_grpc_patch()
    http_address = network.address_of(http_listener)
    try:
        gateway = Gateway(
            service,
            service.metrics,
            tracer,
            store,
            budget=service.budget,
            client_timeout=settings.client_timeout,
        )
        async with network.serving_http(gateway, http_listener, settings, grace=1):
            loading = in_background(load)
            if await network.first_of(loading, post.stop_requests.get()) == 1:
                abandon_loading()
            service.attach(model := loading.result())
            await post.meet()
            if is_leader := post.workers.index == 0:
                await _load_adapters(service, model, settings)
            _tune_garbage_collection()
            await post.meet()
            service.lifecycle.enter(State.READY)
            await post.meet()
            if is_leader:
                url = f"{'https' if credentials else 'http'}://{http_address}"
                announce(Listening(model, grpc_address, url, needs_key=bool(keys)))
            await _run(service, settings, post)
            await post.meet()  # Until all have drained, metrics are asked of all.
    finally:
        await rpc.stop(grace=0.5)
        service.close()
        if tracer:
            tracer.close()


async def _load_adapters(service: Service, model: ServedModel, settings: ServeSettings) -> None:
    for name, path in settings.adapters:
        try:
            await service.adapters.load(model, name, path)
        except TokenwireError as error:
            raise StartupError(f"--lora {name}={path}: {error.problem}") from None


async def _run(service: Service, settings: ServeSettings, post: Post) -> None:
    lifecycle, model, signals = service.lifecycle, service.model, post.stop_requests
    assert model
    failure = lifecycle.watch(model.task, settings.stall_timeout)
    if await network.first_of(signals.get(), failure, post.engine_died.wait()):
        lifecycle.enter(State.DEAD)
        await lifecycle.fail_calls()
        raise StartupError(
            "The engine has died or stopped making progress; the log above may say why."
        )
    log.info("Draining %d open calls. A second signal stops them at once.", len(lifecycle.calls))
    draining = lifecycle.drain(settings.drain_delay, settings.drain_grace)
    if await network.first_of(draining, signals.get(), post.engine_died.wait()):
        await lifecycle.drain(0, 0)


def _tune_garbage_collection() -> None:
    """Collects rarely, and skips what start-up loaded. Streams leave few cycles to collect."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
