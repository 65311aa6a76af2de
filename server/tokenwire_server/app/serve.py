"""`tokenwire serve`: listen, load, serve until told to stop, then drain."""

import asyncio
import gc
import logging
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from tokenwire.errors import TokenwireError
from tokenwire_server.app import checks, network
from tokenwire_server.app.headless import join_engine
from tokenwire_server.app.loading import load_model
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint.views import remove_views
from tokenwire_server.gateway import Gateway, open_store
from tokenwire_server.rpc import loop, make_server
from tokenwire_server.service import ServedModel, Service, State
from tokenwire_server.service.memory import Budget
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


def serve(
    settings: ServeSettings, engine_flags: list[str], announce: Callable[[Listening], None]
) -> None:
    checks.check_options(settings, engine_flags)
    if settings.headless:
        join_engine(settings, engine_flags)
        return
    loop.run(_serve(settings, lambda: load_model(settings, engine_flags), announce))


async def _serve(
    settings: ServeSettings, load: Callable[[], ServedModel], announce: Callable[[Listening], None]
) -> None:
    keys, credentials = checks.api_keys(settings), network.server_credentials(settings)
    signals = network.stop_requested()
    network.raise_open_file_limit()
    http_listener = network.listen(settings.host, settings.http_port, "--http-port")
    # gRPC cannot adopt a socket, and its own report of a taken port is many unclear lines.
    with network.listen(settings.host, settings.grpc_port, "--grpc-port") as trial:
        grpc_address = network.address_of(trial)
    if network.is_exposed(http_listener) and not keys and not settings.tls_client_ca:
        log.warning("Anyone who can reach %s can use this server. Set --api-key.", settings.host)
    tracer = Tracer(settings.otlp_endpoint) if settings.otlp_endpoint else None
    service = Service(
        model_name=settings.names[0],
        api_keys=keys,
        admin_keys=checks.admin_keys(settings, keys),
        max_sequences=settings.max_sequences,
        tracer=tracer,
        media_domains=settings.allowed_media_domains or (),
        budget=Budget(settings.memory_budget_mib << 20),
        client_timeout=settings.client_timeout,
    )
    store = open_store(settings.response_store)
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
            loading = _in_background(load)
            if await network.first_of(loading, signals.get()) == 1:
                _abandon_loading()
            service.model = loading.result()  # From here on, closing the service stops its engine.
            await _load_adapters(service, loading.result(), settings)
            service.serve(loading.result())
            _tune_garbage_collection()
            url = f"{'https' if credentials else 'http'}://{http_address}"
            announce(Listening(loading.result(), grpc_address, url, needs_key=bool(keys)))
            await _run(service, settings, signals)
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


async def _run(service: Service, settings: ServeSettings, signals: asyncio.Queue[int]) -> None:
    lifecycle, model = service.lifecycle, service.model
    assert model
    failure = (
        lifecycle.watch(model, settings.stall_timeout)
        if model.any_engine
        else asyncio.Event().wait()
    )
    if await network.first_of(signals.get(), failure) == 1:
        lifecycle.enter(State.DEAD)
        await lifecycle.fail_calls()
        raise StartupError(
            "The engine has died or stopped making progress; the log above may say why."
        )
    log.info("Draining %d open calls. A second signal stops them at once.", len(lifecycle.calls))
    if await network.first_of(
        lifecycle.drain(settings.drain_delay, settings.drain_grace), signals.get()
    ):
        await lifecycle.drain(0, 0)


def _in_background(load: Callable[[], ServedModel]) -> asyncio.Future[ServedModel]:
    """Loads on a thread that cannot hold up an exit, while health checks are answered."""
    result: Future[ServedModel] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(load())
        except SystemExit as exit:
            result.set_exception(StartupError(f"Loading ended with exit status {exit.code}."))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="load", daemon=True).start()
    return asyncio.wrap_future(result)


def _abandon_loading() -> None:
    """A download or a load cannot be interrupted, and an orderly exit would wait for it."""
    for child in multiprocessing.active_children():
        child.terminate()
        child.join(5)
        child.kill()
    remove_views()
    sys.stderr.flush()
    os._exit(0)


def _tune_garbage_collection() -> None:
    """Collects rarely, and skips what start-up loaded. Streams leave few cycles to collect."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
