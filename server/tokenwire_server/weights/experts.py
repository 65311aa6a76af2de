"""Checks the part of a LoRA adapter that is for a mixture's experts."""

import re
from collections.abc import Collection, Mapping

from tokenwire_server.checkpoint.formats import CheckpointFormat
from tokenwire_server.checkpoint.resolve import Checkpoint
from tokenwire_server.startup import StartupError

Pair = tuple[tuple[int, ...], tuple[int, ...]]
"""The shapes of a module's two matrices."""

# PEFT stacks all experts: the first name has their gate and up projections, the second their down.
_STACKED = (".experts.base_layer", ".experts")


def is_stacked(module: str) -> bool:
    return module.endswith(_STACKED)


def check_place(module: str, base: Checkpoint, base_modules: Collection[str]) -> None:
    """Refuses experts under a name that the model lacks, which vLLM would silently skip."""
    parent = module.partition(".experts")[0]
    layer = re.match(r"layers\.\d+\.", parent)
    parents = {
        name.partition(".experts")[0]
        for name in base_modules
        if layer and name.startswith(layer[0]) and ".experts" in name
    }
    if parents and base.format is CheckpointFormat.MISTRAL:
        # vLLM loads the model as DeepSeek if it has shared experts, and otherwise as Mixtral.
        has_shared = (base.config.get("moe") or {}).get("num_shared_experts")
        parents = {f"{name}.{'mlp' if has_shared else 'block_sparse_moe'}" for name in parents}
    if not parents:
        raise StartupError(f"It adapts {module}, which the base model does not have.")
    if parent not in parents:
        raise StartupError(
            f"It adapts {parent}.experts, which the engine knows as {min(parents)}.experts and "
            "would leave out. Rename those tensors, or merge the adapter."
        )


def check_stacked(matrices: Mapping[str, Pair], hidden_size: int | None) -> None:
    """vLLM takes only both projections together, and halves the first into gate and up."""
    for experts in {name.removesuffix(".base_layer") for name in matrices if is_stacked(name)}:
        if not {experts, f"{experts}.base_layer"} <= matrices.keys():
            raise StartupError(
                f"It adapts only one of gate_up_proj and down_proj in {experts}, and the engine "
                "needs both. Merge the adapter."
            )
        (_, reads), (doubled, _) = matrices[f"{experts}.base_layer"]
        (_, inner), (writes, _) = matrices[experts]
        if doubled != 2 * inner or not reads == writes == (hidden_size or reads):
            raise StartupError(
                f"Its {experts} go from {reads} to {doubled} values and from {inner} to {writes}, "
                "which is not how the engine stacks this model's experts. Merge the adapter."
            )
