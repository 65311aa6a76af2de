"""What the checks and the benchmark ask of an NVIDIA GPU."""

import subprocess

# With these, several engines fit on one GPU, and none measures the memory that the others use.
SMALL_SHARE = ("--gpu-memory-utilization", "0.03", "--kv-cache-memory-bytes", str(2 << 30))


def name() -> str:
    return _ask("name")


def used_mib() -> int:
    """Of the whole GPU, because inside a container nvidia-smi cannot tell processes apart."""
    return int(_ask("memory.used"))


def _ask(field: str) -> str:
    """The GPU that torch would use, which CUDA_VISIBLE_DEVICES may have chosen."""
    import torch

    uuid = torch.cuda.get_device_properties(0).uuid
    query = (f"--query-gpu={field}", "--format=csv,noheader,nounits", f"--id=GPU-{uuid}")
    return subprocess.check_output(["nvidia-smi", *query], text=True).strip()
