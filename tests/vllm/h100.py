"""Runs `vllm serve` and `tokenwire serve` as far as their VllmConfig, as if on eight H100s.

It is a program of its own, because vLLM settles on a platform once in a process. It reads command
lines as JSON, and writes both configurations of each, flattened, to the file that it is given.
"""

import dataclasses
import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from unittest.mock import MagicMock, patch


def pretend_to_have_h100s():
    """vLLM's real CUDA platform, with only its questions to the driver answered for it."""
    attention = ("vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C")
    for compiled in ("_C", "_C_stable_libtorch", *attention):
        sys.modules[f"vllm.{compiled}"] = MagicMock()
    import torch

    for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, question, lambda capability: True)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class H100(NonNvmlCudaPlatform):
        device_count = classmethod(lambda cls: 8)
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100 80GB HBM3")
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_total_memory = classmethod(lambda cls, device_id=0: 80 << 30)

    vllm.platforms.current_platform = H100()


def flattened(value, path=""):
    if hasattr(value, "to_dict"):  # transformers' configs
        value = value.to_dict()
    elif dataclasses.is_dataclass(value):
        value = {own.name: getattr(value, own.name, None) for own in dataclasses.fields(value)}
    if not isinstance(value, dict) or not value:
        shown = sorted(map(str, value)) if isinstance(value, set | frozenset) else value
        return {path: re.sub(" at 0x[0-9a-f]+", "", str(shown))}
    inner = (flattened(own, f"{path}.{key}".lstrip(".")) for key, own in value.items())
    return {name: text for part in inner for name, text in part.items()}


def config_of(main, program, words):
    from vllm.engine.arg_utils import EngineArgs

    built, create = [], EngineArgs.create_engine_config

    def create_and_stop(*arguments, **named):
        built.append(flattened(create(*arguments, **named)))
        raise InterruptedError

    with (
        patch.object(EngineArgs, "create_engine_config", create_and_stop),
        patch.object(sys, "argv", [program, "serve", *words]),
    ):
        try:
            with suppress(InterruptedError):
                main()
        except SystemExit:
            if not built:
                raise
    return built[0]


if __name__ == "__main__":
    pretend_to_have_h100s()
    from vllm.entrypoints.cli.main import main as vllm_main

    from tokenwire_server.cli import main as tokenwire_main

    programs = {"tokenwire": tokenwire_main, "vllm": vllm_main}
    configs = {
        name: {program: config_of(main, program, words) for program, main in programs.items()}
        for name, words in json.load(sys.stdin).items()
    }
    Path(sys.argv[1]).write_text(json.dumps(configs))
