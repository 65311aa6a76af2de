"""vLLM's engine arguments, from our options and the flags after `--`."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NoReturn

from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

_TESTED_RELEASES = ((0, 32), (0, 35))
# Flags that we set, or that only vLLM's own HTTP server would act on, and what to use instead.
_OURS = {
    "model": "the MODEL argument",
    "tokenizer": "--tokenizer",
    "revision": "--revision",
    "tokenizer_revision": "--revision",
    "dtype": "--dtype",
    "max_model_len": "--max-model-len",
    "served_model_name": "--served-model-name",
    "config_format": "--checkpoint-format",
    "tokenizer_mode": "--tokenizer-backend",
    "skip_tokenizer_init": "--tokenizer-backend",
    "reasoning_parser": "--reasoning-parser",
    "generation_config": "--default-sampling",
    "override_generation_config": "--default-sampling",
    "download_dir": "the HF_HOME variable",
    "hf_token": "the HF_TOKEN variable",
}
_UNSET = object()


def is_installed() -> bool:
    return find_spec("vllm") is not None


def is_supported_release() -> bool:
    import vllm

    return bool(_TESTED_RELEASES[0] <= tuple(vllm.__version_tuple__[:2]) <= _TESTED_RELEASES[1])


def has_device() -> bool:
    _import_vllm()
    from vllm.platforms import current_platform

    return bool(current_platform.device_type)


def parse_flags(flags: Sequence[str]) -> dict[str, Any]:
    """Returns the engine arguments that the flags set, and no defaults."""
    if not flags:
        return {}
    _import_vllm()
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise StartupError(f"vLLM rejects the flags after `--`: {message}")

    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False))
    parser.error = refuse
    parser.set_defaults(**dict.fromkeys((action.dest for action in parser._actions), _UNSET))
    given = {k: v for k, v in vars(parser.parse_args(list(flags))).items() if v is not _UNSET}
    # Other load formats, such as a faster loader, do not contradict the checkpoint's format.
    if given.get("load_format") in ("auto", "hf", "mistral"):
        raise StartupError("Tokenwire sets vLLM's --load-format. Use --checkpoint-format.")
    for name in given.keys() & _OURS.keys():
        flag = "--" + name.replace("_", "-")
        raise StartupError(f"Tokenwire sets vLLM's {flag}. Use {_OURS[name]}, before the `--`.")
    return given


def engine_arguments(values: Mapping[str, Any]) -> Any:
    _import_vllm()
    from vllm.engine.arg_utils import AsyncEngineArgs

    arguments = AsyncEngineArgs(**values)
    # Our grammars are llguidance's, and 0.32 keeps whichever backend its first request picks.
    if arguments.structured_outputs_config.backend == "auto":
        arguments.structured_outputs_config.backend = "guidance"
    return arguments


@cache
def _import_vllm() -> None:
    # As a library vLLM forks, which can deadlock beside the threads of gRPC and tokenizers.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    # With its default of 128, vLLM wakes every stream for every token even when it is behind.
    os.environ.setdefault("VLLM_V1_OUTPUT_PROC_CHUNK_SIZE", "65536")
    import vllm

    if not is_supported_release():
        log.warning("vLLM %s is outside the supported releases, 0.32 to 0.35", vllm.__version__)
