"""What a checkpoint says about embedding or reranking, as sentence-transformers reads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenwire_server.checkpoint.files import read_json
from tokenwire_server.checkpoint.kinds import is_encoder
from tokenwire_server.checkpoint.modules import Module, read_modules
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
    task: Literal["embed", "rerank"]
    mode: str = ""
    normalized: bool
    """Vectors are scaled to length 1, or scores go through a sigmoid."""
    dense: Sequence[Path] = ()
    """The folders of the linear layers that follow the pooling."""
    max_length: int | None = None
    lower_case: bool = False
    uses_token_types: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str = ""
    can_shorten: bool = False
    trained_dimensions: Sequence[int] = ()


def read_pooling(checkpoint: Checkpoint) -> Pooling | None:
    """None if the files do not say that the model embeds or reranks."""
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
    if any(module.kind == "Pooling" for module in modules):
        _refuse_settings(encoder, settings, "truncate_dim")
        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
        default = settings.get("default_prompt_name") or ""
        if default and default not in prompts:
            raise StartupError(f"{checkpoint.original} lacks its default prompt, {default!r}.")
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
    if any(
        name.endswith("ForSequenceClassification") for name in config.get("architectures") or ()
    ):
        if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
            raise StartupError(
                f"{checkpoint.original} sorts texts into {labels} classes, and only a classifier "
                "with one score can rerank. Serve only its tokenizer with --engine none."
            )
        if not is_encoder(config):
            raise StartupError(
                f"{checkpoint.original} is a reranker built on a decoder "
                f"({config.get('model_type')}). Those are trained on a prompt around the query and "
                "the document, and are not served."
            )
        _refuse_settings(encoder, settings, "default_prompt_name")
        if len(modules) > 1:
            raise StartupError(f"A reranker with a {modules[1].kind} module is not served.")
        inputs = read_json(folder / "tokenizer_config.json").get("model_input_names")
        is_typed = (config.get("type_vocab_size") or 0) > 1
        return Pooling(
            task="rerank",
            normalized=_has_sigmoid(config, settings),
            uses_token_types=is_typed and (not inputs or "token_type_ids" in inputs),
            **shared,
        )
    return None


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
