"""What a checkpoint says about embedding or scoring, as sentence-transformers reads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenwire_server.checkpoint.files import read_json
from tokenwire_server.checkpoint.kinds import has_classifier_head, is_encoder, label_count
from tokenwire_server.checkpoint.modules import Module, read_modules
from tokenwire_server.checkpoint.rerankers import PairPrompt
from tokenwire_server.checkpoint.resolve import Checkpoint
from tokenwire_server.startup import StartupError

# Older files have a switch for each mode.
_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_DENSE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_SERVED_MODULES = re.compile(r"Transformer Pooling( Dense)*( Normalize)?")
# These number their positions from 2, so the table has two entries that no token can use.
_ROBERTAS = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass(frozen=True, kw_only=True)
class Pooling:
    task: Literal["embed", "rerank", "classify"]
    mode: str = ""
    normalized: bool
    """Vectors are scaled to length 1, or scores become probabilities."""
    dense: Sequence[Path] = ()
    """The folders of the linear layers that follow the pooling."""
    max_length: int | None = None
    lower_case: bool = False
    uses_token_types: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    can_shorten: bool = False
    trained_dimensions: Sequence[int] = ()
    labels: Sequence[str] = ()
    is_multi_label: bool = False
    is_regression: bool = False
    """For a reranker: its score is a quantity, although it ranks by that score's sigmoid."""
    padding_id: int | None = None
    """transformers scores a decoder's input at its last token that is not this one."""
    pair_prompt: PairPrompt | None = None


def read_pooling(checkpoint: Checkpoint, pair_prompt: PairPrompt | None) -> Pooling | None:
    """None if the files do not say that the model embeds, reranks or classifies."""
    folder, config = checkpoint.folder, checkpoint.config
    settings = read_json(folder / "config_sentence_transformers.json")
    encoder = read_json(folder / "sentence_bert_config.json")
    shared: dict[str, Any] = {
        "max_length": encoder.get("max_seq_length") or _longest_input(checkpoint),
        "lower_case": bool(encoder.get("do_lower_case")),
    }
    modules = read_modules(folder)
    for module in modules:
        if not module.class_path.startswith("sentence_transformers."):
            raise StartupError(
                f"modules.json lists {module.class_path}, which is not sentence-transformers' own. "
                "Without its code the model would give other numbers, so it is not served."
            )
    prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
    default = settings.get("default_prompt_name") or ""
    if default and default not in prompts:
        raise StartupError(f"{checkpoint.original} lacks its default prompt, {default!r}.")
    if any(module.kind == "Pooling" for module in modules):
        _refuse_settings(encoder, settings, "truncate_dim")
        return Pooling(
            task="embed",
            mode=_mode(folder, modules, any(prompts.values())),
            normalized=modules[-1].kind == "Normalize",
            dense=[_dense(folder, module) for module in modules if module.kind == "Dense"],
            prompts=prompts,
            default_prompt_name=default,
            **shortening(config),
            **shared,
        )
    has_head = has_classifier_head(config)
    labels = _labels(config) if has_head else ()
    is_lone_score = len(labels) == 1
    if has_head and len(modules) > 1:
        raise StartupError(f"A classifier with a {modules[1].kind} module is not served.")
    if has_head and not is_encoder(config):
        shared["padding_id"] = checkpoint.setting("pad_token_id")
    if pair_prompt:
        return Pooling(
            task="rerank",
            normalized=_has_sigmoid(config, settings),
            pair_prompt=pair_prompt,
            prompts=prompts,
            default_prompt_name=default,
            **shared,
        )
    if is_lone_score and is_encoder(config):
        _refuse_settings(encoder, settings, "default_prompt_name")
        inputs = read_json(folder / "tokenizer_config.json").get("model_input_names")
        is_typed = (config.get("type_vocab_size") or 0) > 1
        return Pooling(
            task="rerank",
            labels=labels,
            normalized=_has_sigmoid(config, settings),
            is_regression=config.get("problem_type") == "regression",
            uses_token_types=is_typed and (not inputs or "token_type_ids" in inputs),
            **shared,
        )
    if has_head:
        # As in transformers' training, a single output is a quantity unless the config says no.
        problem = config.get("problem_type") or ("regression" if is_lone_score else "")
        return Pooling(
            task="classify",
            labels=labels,
            normalized=problem != "regression",
            is_multi_label=problem == "multi_label_classification",
            **shared,
        )
    return None


def _labels(config: Mapping[str, Any]) -> list[str]:
    names = config.get("id2label") or {}
    return [str(names.get(str(n), f"LABEL_{n}")) for n in range(label_count(config))]


def shortening(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Pooling` that say whether vectors may be cut to fewer dimensions."""
    sizes = config.get("matryoshka_dimensions") or ()
    return {"can_shorten": bool(sizes or config.get("is_matryoshka")), "trained_dimensions": sizes}


def usable_positions(checkpoint: Checkpoint) -> int | None:
    positions = checkpoint.context_length
    return positions and positions - 2 * (checkpoint.config.get("model_type") in _ROBERTAS)


def _refuse_settings(encoder: Mapping[str, Any], settings: Mapping[str, Any], key: str) -> None:
    """Refuses the settings with which sentence-transformers would give other numbers."""
    unserved = {
        "a chat template around each text": "message" in (encoder.get("modality_config") or ()),
        "processing_kwargs": encoder.get("processing_kwargs"),
        key: settings.get(key),
    }
    for name in filter(unserved.get, unserved):
        raise StartupError(
            f"The model's sentence-transformers files set {name}, which is not served."
        )


def _dense(folder: Path, module: Module) -> Path:
    """vLLM would carry on without a layer that it cannot load."""
    config = read_json((path := folder / module.path) / "config.json")
    if not config or not any((path / name).is_file() for name in _DENSE_WEIGHTS):
        raise StartupError(f"The model lacks the files of {module.path}. Download it again.")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if config.get("use_residual") or activation not in ("Tanh", "Identity"):
        raise StartupError(
            f"{module.path} is more than a linear layer and a tanh, and is not served."
        )
    return path


def _longest_input(checkpoint: Checkpoint) -> int | None:
    stated = read_json(checkpoint.folder / "tokenizer_config.json").get("model_max_length") or 0
    # transformers writes 1e30 where there is no limit.
    limits = (int(stated) if stated < 1 << 31 else None, usable_positions(checkpoint))
    return min(filter(None, limits), default=None)


def _mode(folder: Path, modules: list[Module], has_prompts: bool) -> str:
    if not _SERVED_MODULES.fullmatch(kinds := " ".join(module.kind for module in modules)):
        raise StartupError(
            f"modules.json lists {kinds}. Only a Transformer, a Pooling, any Dense layers and a "
            "Normalize are served, in that order."
        )
    name = f"{modules[1].path}/config.json"
    if not (config := read_json(folder / name)):
        raise StartupError(f"The model lacks {name}, which says how to pool. Download it again.")
    modes = config.get("pooling_mode") or [
        m for key, m in _MODE_SWITCHES.items() if config.get(key)
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODE_SWITCHES.values():
        raise StartupError(
            f"{name} asks for pooling by {' and '.join(modes)}, which is not served."
        )
    if has_prompts and config.get("include_prompt") is False:
        raise StartupError(f"{name} leaves prompts out of the pooling, which is not served.")
    return str(modes[0])


def _has_sigmoid(config: Mapping[str, Any], settings: Mapping[str, Any]) -> bool:
    """Each generation of the library has kept a reranker's activation in another place."""
    name = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (kind := name.rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise StartupError(f"The model's scores go through {name}, which is not served.")
    return bool(kind == "Sigmoid")
