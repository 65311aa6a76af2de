"""What a checkpoint says about embedding or reranking, as sentence-transformers reads it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tokenwire_server.checkpoint.files import read_json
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
    if any(module.kind == "Pooling" for module in modules):
        prompts = {name: text or "" for name, text in (settings.get("prompts") or {}).items()}
        default = settings.get("default_prompt_name") or ""
        if default and default not in prompts:
            raise StartupError(f"{checkpoint.original} lacks its default prompt, {default!r}.")
        return Pooling(
            task="embed",
            mode=_mode(folder, modules, any(prompts.values())),
            normalized=modules[-1].kind == "Normalize",
            dense=[folder / module.path for module in modules if module.kind == "Dense"],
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
        return Pooling(task="rerank", normalized=_has_sigmoid(config, settings), **shared)
    return None


def shortening(config: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `Pooling` that say whether a vector's start is a vector too."""
    sizes = config.get("matryoshka_dimensions") or ()
    return {"can_shorten": bool(sizes or config.get("is_matryoshka")), "trained_dimensions": sizes}


def usable_positions(checkpoint: Checkpoint) -> int | None:
    positions = checkpoint.context_length
    return positions and positions - 2 * (checkpoint.config.get("model_type") in _ROBERTAS)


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
