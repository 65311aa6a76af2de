"""vLLM's engine arguments and configuration, built by the same steps as in `vllm serve`."""

import logging
import os
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from typing import Any, NoReturn

from tokenwire_server.engines.vllm import releases
from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)

_UNSET = object()


def is_installed() -> bool:
    return find_spec("vllm") is not None


def has_device() -> bool:
    import_vllm()
    from vllm.platforms import current_platform

    return bool(current_platform.device_type)


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Returns the engine arguments that the flags set, and no defaults.

    A word that belongs to no flag is returned as "model_tag".
    """
    if not flags:
        return {}

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"vLLM's engine rejects the flags: {message}")

    parser = _engine_parser()
    parser.error = refuse
    parser.set_defaults(**dict.fromkeys((action.dest for action in parser._actions), _UNSET))
    parser.add_argument("model_tag", nargs="?", default=_UNSET)
    # `name: false` in a config file arrives as --no-name. For a plain switch that is the default.
    known = parser._option_string_actions
    plain = {f"--no-{flag[2:]}" for flag, action in known.items() if action.const is True}
    try:
        parsed = parser.parse_args([flag for flag in flags if flag not in plain or flag in known])
    except IndexError:  # vLLM reads past the end of the line.
        refuse(f"{flags[-1]} needs a value")
    return {name: value for name, value in vars(parsed).items() if value is not _UNSET}


def engine_arguments(values: Mapping[str, Any]) -> Any:
    """`values` are set on top of the defaults of vLLM's own command line."""
    namespace = _with_values(_engine_parser(), values)
    from vllm.engine.arg_utils import AsyncEngineArgs

    return AsyncEngineArgs.from_cli_args(namespace)


def make_room_for_bad_words(count: int) -> None:
    """vLLM's sampler dies on more than these variables allow. Its processes inherit them."""
    from vllm import envs

    for name in ("VLLM_MAX_NUM_BAD_WORDS", "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS"):
        if count and count > getattr(envs, name, count):
            os.environ[name] = str(count)


def engine_config(arguments: Any, workers: int = 1, index: int = 0) -> Any:
    """For worker `index` of those that share the engine. The supervisor's index is -1."""
    from vllm.usage.usage_lib import UsageContext

    # vLLM has no flag for these. `vllm serve --api-server-count` sets them in the same way.
    arguments._api_process_count, arguments._api_process_rank = workers, index
    # The context decides the batch sizes: without it, an H100 would run an eighth as much at once.
    return arguments.create_engine_config(usage_context=UsageContext.OPENAI_API_SERVER)


@contextmanager
def reporting_start_failure() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"vLLM failed to start: {one_line(error)}") from error


def import_reasoning_plugin(path: str) -> None:
    """Registers the file's parsers with vLLM, so that they can be borrowed by name."""
    from vllm.reasoning import ReasoningParserManager

    ReasoningParserManager.import_reasoning_parser(path)


def run_headless(values: Mapping[str, Any]) -> None:
    """Runs this node's share of a distributed engine until it is signalled. Main thread only."""
    import_vllm()
    from vllm.entrypoints.cli import serve
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # The first node takes each step's statistics as the sign that this one is making progress.
    headless = {"headless": True, "api_server_count": 0, "disable_log_stats": False}
    serve.run_headless(
        _with_values(serve.make_arg_parser(FlexibleArgumentParser()), {**values, **headless})
    )


def _engine_parser() -> Any:
    import_vllm()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))


def _with_values(parser: Any, values: Mapping[str, Any]) -> Namespace:
    namespace = Namespace(**{**vars(parser.parse_args([])), **values})
    # Our grammars are llguidance's, and 0.32 keeps whichever backend its first request picks.
    if namespace.structured_outputs_config.backend == "auto":
        namespace.structured_outputs_config.backend = "guidance"
    # With one, the engine would hold back a grammar that itself covers the thinking block.
    if namespace.structured_outputs_config.reasoning_parser:
        log.warning("The engine is given no reasoning parser. Name ours with --reasoning-parser.")
        namespace.structured_outputs_config.reasoning_parser = ""
    return namespace


@cache
def import_vllm() -> None:
    """Sets the variables that vLLM and its processes read, then imports it."""
    # As a library vLLM forks, which can deadlock beside the threads of gRPC and tokenizers.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # With its default of 128, vLLM wakes every stream for every token even when it is behind.
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "65536")
    # FlashInfer builds its kernels with the `ninja` that pip installed. vLLM looks for it on PATH,
    # where it is not if the virtual environment was never activated.
    scripts, path = sysconfig.get_path("scripts"), os.get_exec_path()
    if scripts not in path:
        os.environ["PATH"] = os.pathsep.join([scripts, *path])
    import vllm

    if not releases.is_supported_release():
        log.warning(
            "vLLM %s is outside the supported releases, %d.%d to %d.%d",
            vllm.__version__,
            *releases.OLDEST,
            *releases.NEWEST,
        )
