"""Runs the official vLLM wheel with no GPU, for tests. It is never a way to serve.

vLLM is told that it has H100s, so its configuration, scheduler, grammar backend and cache manager
are those that GPU users get. Only the executor is ours: it runs a small model with transformers.
"""

import os
import tempfile
from pathlib import Path

from harness.processes import QUICK_START, ROOT, VLLM_OFFLINE

# vLLM finds a platform by an installed package's entry point, so this folder looks like one.
_PLUGIN_FOLDER = tempfile.TemporaryDirectory(prefix="stand-in-")
(_PACKAGE := Path(_PLUGIN_FOLDER.name, "stand_in-0.dist-info")).mkdir()
(_PACKAGE / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-in\nVersion: 0\n")
(_PACKAGE / "entry_points.txt").write_text(
    "[vllm.platform_plugins]\nstand_in = harness.stand_in.gpus:register\n"
)


def environment() -> dict[str, str]:
    """The variables with which `tokenwire serve` and `vllm serve` run on the stand-in."""
    paths = (_PLUGIN_FOLDER.name, str(QUICK_START), str(ROOT))
    return VLLM_OFFLINE | {
        "PYTHONPATH": os.pathsep.join(paths),
        "VLLM_TARGET_DEVICE": "cuda",
        "CUDA_VISIBLE_DEVICES": "",  # With this, vLLM imports Triton though it finds no driver.
        "OMP_NUM_THREADS": "1",
    }
