"""Finds a LoRA adapter's files, and checks them against the base model's.

vLLM pads a matrix that is too small, and skips one for which it has no layer, both in silence.
"""

import json
import math
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenwire_server.checkpoint.files import (
    TensorEntry,
    read_json,
    read_safetensors_header,
    read_tensor_entries,
)
from tokenwire_server.checkpoint.formats import MISTRAL_NAMES, CheckpointFormat
from tokenwire_server.checkpoint.resolve import Checkpoint
from tokenwire_server.checkpoint.sources import open_source
from tokenwire_server.startup import StartupError
from tokenwire_server.weights import experts
from tokenwire_server.weights.names import is_for_vision, split_wrappers
from tokenwire_server.weights.saved_tables import BaseTables, is_saved_table

_CONFIG = "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_MATRIX = re.compile(r"(.+)\.lora_(?:([AB])\.weight|embedding_([AB]))")
_NEVER_APPLIED = (
    *("use_dora", "modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication"),
    *("use_qalora", "use_bdlora", "trainable_token_indices", "arrow_config", "kasa_config"),
)
# These ways to start training move a part of the base model's weights into the adapter.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq")
_FUSED = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_FUSED |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_EMBEDDINGS = ("lm_head", "embed_tokens")
_PATTERNS = ("rank_pattern", "alpha_pattern")
_READ_HIDDEN_STATE = ("q_proj", "k_proj", "v_proj", "qkv_proj", "gate_proj", "up_proj")
_WRITE_HIDDEN_STATE = ("o_proj", "down_proj")


@dataclass(frozen=True)
class AdapterSupport:
    """What an engine can apply."""

    max_rank: int = 512
    patterns: bool = True
    """Modules with a rank or an alpha of their own."""
    embeddings: bool = True
    vision: bool = True
    targets: Collection[str] | None = None
    """The only kinds of module that it adapts, if the operator named some."""
    latent_attention: bool = True
    """kv_b_proj, which DeepSeek's kind of attention folds into other matrices for decoding."""
    keys_as_values: bool = True
    """k_proj, in Gemma 4's layers that use it for their values too."""
    text_names: bool = True
    """An adapter that was trained on the text half of a vision model, under that half's names."""


@dataclass(frozen=True)
class AdapterFiles:
    config: Mapping[str, Any]
    weights: Path

    @classmethod
    def find(cls, name: str) -> "AdapterFiles":
        """`name` is a folder's or a hub repository's."""
        source = open_source(name, None)
        weights = next((file for file in _WEIGHTS if file in source.files), _WEIGHTS[0])
        for missing in (file for file in (_CONFIG, weights) if file not in source.files):
            raise StartupError(f"{source.describe_missing(missing)}.")
        folder = source.fetch([_CONFIG, weights])
        return cls(read_json(folder / _CONFIG), folder / weights)

    @property
    def stacks_experts(self) -> bool:
        entries = read_tensor_entries(self.weights)
        return any(map(experts.is_stacked, _matrices(self.weights, entries)))

    def copied_to(self, folder: Path) -> "AdapterFiles":
        (folder / _CONFIG).write_text(
            json.dumps({k: v for k, v in self.config.items() if v is not None})
        )
        return AdapterFiles(self.config, shutil.copyfile(self.weights, folder / self.weights.name))


class AdapterChecker:
    def __init__(self, base: Checkpoint) -> None:
        self._base = base

    @property
    def has_experts(self) -> bool:
        return any(".experts" in name for name in self._modules)

    @property
    def stores_experts_apart(self) -> bool:
        return any(re.search(r"\.experts\.\d", name) for name in self._modules)

    def check(self, files: AdapterFiles, support: AdapterSupport) -> int:
        """Returns the adapter's highest rank, or raises StartupError with what is wrong."""
        _check_config(files.config, support)
        entries = read_tensor_entries(files.weights)
        ranks, matrices = set(), _matrices(files.weights, entries)
        for name, (down, up) in matrices.items():
            prefix, module = split_wrappers(name)
            self._check_is_applied(module, support)
            self._check_is_applied_whole(module, support)
            self._check_prefix(prefix, module, support)
            if len(down) != 2 or len(up) != 2 or down[0] != up[1]:
                raise StartupError(
                    f"{module} has matrices of {down} and {up}, which do not multiply."
                )
            if not experts.is_stacked(module):
                is_transposed = bool(files.config.get("fan_in_fan_out"))
                self._check_shape(module, (up[0], down[1]), is_transposed)
                ranks.add(down[0])
        experts.check_stacked(matrices, self._base.setting("hidden_size"))
        stated = {files.config["r"], *(files.config.get("rank_pattern") or {}).values()}
        for rank in ranks - stated:
            raise StartupError(
                f"The weights have rank {rank}, but {_CONFIG} says {files.config['r']}."
            )
        if (rank := max(stated)) > support.max_rank:
            raise StartupError(f"Its rank is {rank}, and --max-lora-rank is {support.max_rank}.")
        if saved := {name: entry for name, entry in entries.items() if is_saved_table(name)}:
            self._tables.check(files.weights, saved)
        return int(rank)

    @cached_property
    def _tables(self) -> BaseTables:
        return BaseTables(self._base)

    def _check_is_applied(self, module: str, support: AdapterSupport) -> None:
        if is_for_vision(module) and not support.vision:
            raise StartupError(f"It adapts {module}, which needs --enable-tower-connector-lora.")
        kind = module.rpartition(".")[2]
        kinds = {kind, _FUSED.get(kind), "experts" if ".experts" in module else None}
        if support.targets and kinds.isdisjoint(support.targets):
            raise StartupError(f"It adapts {module}, which --lora-target-modules leaves out.")
        if kind in _EMBEDDINGS:
            if not (support.embeddings or support.targets):
                raise StartupError(f"It adapts {module}, which this engine was started without.")
        elif self._modules and ".experts" in module:
            experts.check_place(module, self._base, self._expert_modules)
        elif (
            self._modules
            and module not in self._modules
            and not self._may_have_another_name(module)
        ):
            raise StartupError(f"It adapts {module}, which the base model does not have.")

    def _check_is_applied_whole(self, module: str, support: AdapterSupport) -> None:
        parent, _, kind = module.rpartition(".")
        text_config = self._base.config.get("text_config") or self._base.config
        keys_are_values = (
            kind == "k_proj"
            and text_config.get("attention_k_eq_v")
            and f"{parent}.v_proj" not in self._modules
        )
        if (kind == "kv_b_proj" and not support.latent_attention) or (
            keys_are_values and not support.keys_as_values
        ):
            raise StartupError(
                f"It adapts {module}, which this release of the engine applies only in part. "
                "Use vLLM 0.35 or later, or merge the adapter."
            )

    def _check_prefix(self, prefix: str, module: str, support: AdapterSupport) -> None:
        """vLLM matches whole names, and silently skips a module whose prefix differs."""
        if not module.startswith(("layers.", "h.")) or not self._modules:
            return
        model_type = str(self._base.config.get("model_type"))
        # For these types, AutoModelForCausalLM uses another prefix, which vLLM translates.
        is_translated = prefix == "model." and (
            model_type == "nemotron_h" or (model_type.startswith("qwen3_5") and support.text_names)
        )
        if prefix not in self._layer_prefixes and not is_translated:
            raise StartupError(
                f"It names a module {prefix}{module}, which the engine knows as "
                f"{min(self._layer_prefixes)}{module}. It was trained on another class of model."
            )

    @cached_property
    def _layer_prefixes(self) -> set[str]:
        is_mistral = self._base.format is CheckpointFormat.MISTRAL
        parts = map(split_wrappers, self._tensors)
        stored = {prefix for prefix, rest in parts if rest.startswith(("layers.", "h."))} - {""}
        if self._base.has_vision:  # The prefix depends on transformers' release.
            return (stored or {"language_model.model."}) | {"model.language_model."}
        return stored or ({"model."} if is_mistral else {"model.", "transformer."})

    @cached_property
    def _tensors(self) -> dict[str, TensorEntry]:
        shards = (path for path in self._base.weights if path.suffix == ".safetensors")
        return {k: entry for path in shards for k, entry in read_safetensors_header(path).items()}

    @cached_property
    def _expert_modules(self) -> set[str]:
        """One name for all the experts of a layer, as a large model has tens of thousands."""
        parts = (name.partition(".experts") for name in self._modules)
        return {parent + found for parent, found, _ in parts if found}

    def _may_have_another_name(self, module: str) -> bool:
        """Whether the base model's files may name the module differently. The engine decides."""
        is_mistral = self._base.format is CheckpointFormat.MISTRAL
        layer = re.match(r"layers\.\d+\.", module)
        has_layer = layer and any(name.startswith(layer[0]) for name in self._modules)
        return bool(is_for_vision(module) or (is_mistral and has_layer))

    def _check_shape(self, module: str, shape: tuple[int, int], is_transposed: bool) -> None:
        """`shape` is that of the adapter's product: its outputs by its inputs."""
        kind, hidden = module.rpartition(".")[2], self._base.setting("hidden_size")
        expected = self._modules.get(module)
        if not expected and kind == "lm_head":  # It shares the embeddings' weights.
            expected = self._modules.get("embed_tokens")
        if expected:
            expected = expected[::-1] if is_transposed or kind == "embed_tokens" else expected
        elif hidden and not is_for_vision(module):  # Quantized: only the hidden size is known.
            expected = (
                hidden if kind in _WRITE_HIDDEN_STATE else shape[0],
                hidden if kind in _READ_HIDDEN_STATE else shape[1],
            )
        if expected and shape != expected:
            raise StartupError(
                f"Its {module} is {shape[0]} by {shape[1]}, but the base model's is "
                f"{expected[0]} by {expected[1]}. It was made for another model."
            )

    @cached_property
    def _modules(self) -> dict[str, tuple[int, ...] | None]:
        """The base model's modules, with their shapes unless quantizing has packed them."""
        modules: dict[str, tuple[int, ...] | None] = {}
        for name, entry in self._tensors.items():
            module, _, kind = name.rpartition(".")
            if self._base.format is CheckpointFormat.MISTRAL:
                layer, rest = re.split(r"(?<=\d\.)|^(?!layers\.)", module, maxsplit=1)
                module = layer + MISTRAL_NAMES.get(rest, rest)
            module = split_wrappers(module)[1]
            if kind == "weight" and entry.dtype.startswith(("F", "BF")) and len(entry.shape) == 2:
                modules[module] = entry.shape
            modules.setdefault(module, None)
        return modules


def _check_config(config: Mapping[str, Any], support: AdapterSupport) -> None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        raise StartupError(f"It is of the type {kind}, and only LORA is served.")
    ranks = config.get("rank_pattern") or {}
    for rank in [config.get("r"), *(ranks.values() if isinstance(ranks, dict) else [ranks])]:
        if type(rank) is not int or rank < 1:
            raise StartupError(f"A rank in {_CONFIG} must be a whole number above 0, not {rank!r}.")
    if type(config.get("lora_alpha")) not in (int, float) or config.get("target_modules") is None:
        raise StartupError(f"{_CONFIG} must have target_modules, and a number as lora_alpha.")
    alphas = config.get("alpha_pattern") or {}
    for alpha in [
        config["lora_alpha"],
        *(alphas.values() if isinstance(alphas, dict) else [alphas]),
    ]:
        if type(alpha) not in (int, float) or not alpha or not math.isfinite(alpha):
            raise StartupError(
                f"{_CONFIG} has {alpha!r} as lora_alpha or in alpha_pattern, and the adapter is "
                "multiplied by that. Write the alpha that it was trained with."
            )
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise StartupError(
            f"{_CONFIG} has init_lora_weights {start!r}, with which PEFT changes the base model's "
            "weights too. Merge the adapter, or save it as a plain LoRA. If the served model "
            "already has that change, set init_lora_weights to true."
        )
    unapplied = [*_NEVER_APPLIED, *(() if support.patterns else _PATTERNS)]
    if config.get("bias") != "none":
        unapplied.append("bias")
    for key in filter(config.get, unapplied):
        raise StartupError(
            f"{_CONFIG} sets {key}, which the engine cannot apply. Merge the adapter."
        )


def _matrices(path: Path, entries: Mapping[str, TensorEntry]) -> dict[str, experts.Pair]:
    """The shapes of each module's two matrices."""
    found: dict[str, dict[str, tuple[int, ...]]] = {}
    for name, entry in entries.items():
        if is_saved_table(name):
            continue
        if not (match := _MATRIX.fullmatch(name)):
            raise StartupError(f"{path.name} has {name}, which is not one of LoRA's matrices.")
        module = match[1].removeprefix("base_model.model.")
        found.setdefault(module, {})[match[2] or match[3]] = entry.shape
    if not found:
        raise StartupError(f"{path.name} has no weights.")
    for module in (name for name, pair in found.items() if len(pair) != 2):
        raise StartupError(f"{path.name} has only one of the two matrices of {module}.")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}
