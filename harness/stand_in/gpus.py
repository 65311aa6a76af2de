"""Lets vLLM's CUDA platform be imported where there is no GPU."""

import sys
from unittest.mock import MagicMock

_COMPILED = (
    "_C",
    "_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
)


def register() -> str:
    """vLLM calls this in each of its processes, and takes the class that it names."""
    import torch

    for name in _COMPILED:
        sys.modules[f"vllm.{name}"] = MagicMock()
    for question in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, question, lambda capability: True)
    return "harness.stand_in.h100.H100"
