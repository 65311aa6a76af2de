"""How many front-end processes `vllm serve` starts for a data-parallel engine."""

from collections.abc import Sequence

from tokenwire_server.engines.vllm.launch.arguments import parse_flags

_SINGLE = ("data_parallel_external_lb", "enable_elastic_ep")


def default_workers(engine_flags: Sequence[str]) -> int:
    """One for each rank that this server spreads its calls over."""
    if not any(word.startswith(("--data", "-dp")) for word in engine_flags):
        return 1  # vLLM's parser takes seconds to import.
    flags = parse_flags(engine_flags)
    cannot_share = flags.get("mm_tensor_ipc") == "torch_shm"
    if cannot_share or flags.get("data_parallel_rank") is not None or any(map(flags.get, _SINGLE)):
        return 1
    is_hybrid = (
        flags.get("data_parallel_hybrid_lb") or flags.get("data_parallel_start_rank") is not None
    )
    return int(flags.get("data_parallel_size_local" if is_hybrid else "data_parallel_size") or 1)
