"""The engine arguments that give vLLM room for the operator's LoRA adapters."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenwire_server.engines.vllm.releases import needs_empty_lora_slot
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.adapters import AdapterChecker, AdapterFiles, AdapterSupport

_RANKS = (16, 32, 64, 128, 256, 320, 512)  # vLLM's choices, from its default up.
_EXPERT_LAYOUT_FLAGS = {"enable_mixed_moe_lora_format", "enable_moe_shared_loras"}
_MAX_DEFAULT_SLOTS = 8  # Each takes the memory of an adapter of the highest rank.


def lora_values(
    adapters: Sequence[tuple[str, str]], flags: Mapping[str, Any], checker: AdapterChecker
) -> dict[str, Any]:
    """`adapters` are names and paths. A bad one is refused now, before the model's slow load."""
    if not adapters and not flags.get("enable_lora"):
        return {}
    if flags.get("enable_lora") is False:
        raise StartupError("--lora contradicts --no-enable-lora.")
    support, highest = AdapterSupport(flags.get("max_lora_rank", _RANKS[-1])), 0
    for name, path in adapters:
        try:
            highest = max(highest, checker.check(AdapterFiles.find(path), support))
        except StartupError as error:
            raise StartupError(f"--lora {name}={path}: {error}") from None
    # One more than is served lets an adapter's old and new weights share a batch.
    wanted = len(adapters) + 1
    # Data-parallel ranks of a mixture of experts cannot swap adapters in and out of their slots.
    is_swapped = not (checker.has_experts and flags.get("data_parallel_size", 1) > 1)
    slots = flags.get("max_loras", min(wanted, _MAX_DEFAULT_SLOTS) if is_swapped else wanted)
    values: dict[str, Any] = {"enable_lora": True}
    # Without this, vLLM takes no stacked experts for a model that stores them one by one.
    if checker.stores_experts_apart and not flags.keys() & _EXPERT_LAYOUT_FLAGS:
        values["enable_mixed_moe_lora_format"] = True
    if needs_empty_lora_slot():  # So every adapter needs a slot of its own.
        slots = max(flags.get("max_loras", _MAX_DEFAULT_SLOTS), wanted) + 1
        values["max_cpu_loras"] = max(flags.get("max_cpu_loras") or 0, slots)
    elif "max_loras" not in flags:
        slots = min(slots, flags.get("max_cpu_loras") or slots)
    rank = flags.get("max_lora_rank", next(rank for rank in _RANKS if rank >= highest))
    return values | {"max_loras": slots, "max_lora_rank": rank}
