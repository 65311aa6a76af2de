"""From settings to a ready service. Nothing here opens a port: see `listeners`."""

import logging
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, closing, nullcontext
from functools import partial

from tokenwire.errors import TokenwireError
from tokenwire_server.app.loading import checks, loader
from tokenwire_server.app.serving.background import in_background
from tokenwire_server.app.serving.keys import admin_keys, api_keys
from tokenwire_server.app.serving.process import ProcessRole, ServerPhase
from tokenwire_server.app.settings import ListenSettings, ServeSettings
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.memory.host import default_budget_mib
from tokenwire_server.intake.workers import SINGLE_WORKER, WorkerGroup
from tokenwire_server.service import ServedModel, Service, State
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.tracing import Tracer

log = logging.getLogger(__name__)


@asynccontextmanager
async def open_service(
    settings: ServeSettings, engine_flags: Sequence[str] = ()
) -> AsyncIterator[Service]:
    """A loaded, ready service to call in this process. Leaving the block stops its engine.

    It demands the settings' keys, as a server would. It handles no signals, and does not watch the
    engine for stalls.
    """
    if settings.worker_count > 1 or settings.headless:
        raise StartupError("--workers and --headless are only for a server that has ports.")
    flags, role = list(engine_flags), ProcessRole()
    checks.check_options(settings, flags)
    with (
        open_tracer(settings) as tracer,
        closing(new_service(settings, api_keys(settings), tracer, role)) as service,
    ):
        model = await in_background(partial(loader.load_model, settings, flags))
        await make_ready(service, model, role, settings.adapters)
        yield service


def open_tracer(settings: ListenSettings) -> AbstractContextManager[Tracer | None]:
    return closing(Tracer(settings.otlp_endpoint)) if settings.otlp_endpoint else nullcontext()


def new_budget(settings: ListenSettings, workers: WorkerGroup = SINGLE_WORKER) -> Budget:
    mib = settings.memory_budget_mib or default_budget_mib()
    if workers.index == 0:
        log.info("Open calls may take %d MiB of memory (--memory-budget-mib)", mib)
    return Budget(mib << 20, workers)


def new_service(
    settings: ServeSettings, keys: dict[str, str], tracer: Tracer | None, role: ProcessRole
) -> Service:
    """It has no model yet. It answers probes, and refuses calls until `make_ready`."""
    return Service(
        model_name=settings.names[0],
        api_keys=keys,
        admin_keys=admin_keys(settings, keys),
        has_keyless_rendering="render" in settings.keyless_routes,
        max_sequences=settings.max_sequences,
        tracer=tracer,
        media_domains=settings.allowed_media_domains or (),
        budget=new_budget(settings, role.workers),
        workers=role.workers,
        client_timeout=settings.client_timeout,
    )


async def make_ready(
    service: Service,
    model: ServedModel,
    role: ProcessRole,
    adapters: Collection[tuple[str, str]] = (),
) -> None:
    """Returns once every worker takes calls. `adapters` are the name and path of each --lora."""
    service.attach(model)
    await role.barrier(ServerPhase.MODEL_ATTACHED)
    for name, path in adapters if role.is_leader else ():
        try:
            await service.adapters.load(model, name, path)
        except TokenwireError as error:
            raise StartupError(f"--lora {name}={path}: {error.problem}") from None
    await role.barrier(ServerPhase.ADAPTERS_LOADED)
    service.lifecycle.enter(State.READY)
    await role.barrier(ServerPhase.READY)
