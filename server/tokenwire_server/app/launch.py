"""`tokenwire serve`: as one process, as several workers, or as a headless node."""

import sys
from dataclasses import replace
from functools import partial

from tokenwire_server.app.loading import checks, loader
from tokenwire_server.app.serving.headless import join_engine
from tokenwire_server.app.serving.ports import Ports
from tokenwire_server.app.serving.process import ProcessRole
from tokenwire_server.app.serving.serve import Announce, serve
from tokenwire_server.app.serving.workers.supervisor import supervise
from tokenwire_server.app.settings import MAX_WORKERS, ServeSettings
from tokenwire_server.engines.vllm.launch.front_ends import default_workers
from tokenwire_server.rpc import loop


def launch(settings: ServeSettings, engine_flags: list[str], announce: Announce) -> None:
    """`announce` is called once the server is ready, maybe in another process."""
    checks.check_options(settings, engine_flags)
    if not (settings.workers or settings.headless) and sys.platform == "linux":
        settings = replace(settings, workers=min(default_workers(engine_flags), MAX_WORKERS))
    if settings.headless:
        join_engine(settings, engine_flags)
    elif settings.worker_count > 1:
        supervise(settings, engine_flags, announce)
    else:
        load = partial(loader.load_model, settings, engine_flags)
        loop.run(serve(settings, ProcessRole(), Ports.take(settings), load, announce))
