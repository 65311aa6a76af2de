"""`tokenwire serve --headless`: one node's share of an engine that another node serves."""

import logging

from tokenwire_server.app.loading import checks
from tokenwire_server.app.loading.engines import choose_engine
from tokenwire_server.app.loading.sources import find_sources
from tokenwire_server.app.loading.vllm_setup import VllmSetup, read_engine_flags
from tokenwire_server.app.serving import network
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)


def join_engine(settings: ServeSettings, engine_flags: list[str]) -> None:
    """Takes the same steps as the serving node, so that both give vLLM the same arguments."""
    choose_engine(settings.engine, has_vllm_flags=True)
    flags = read_engine_flags(engine_flags)
    sources = find_sources(settings, checks.named_backend(settings), weights=True)
    network.raise_open_file_limit()
    log.info("This node is headless: it takes no calls, so the flags about serving do not apply")
    try:
        vllm_arguments.run_headless(VllmSetup(settings, sources, flags).values)
    except Exception as error:
        raise StartupError(f"vLLM failed on this node: {one_line(error)}") from error
