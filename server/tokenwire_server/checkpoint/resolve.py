"""From a model's name to a checked local folder and the facts in its config."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tokenwire_server.checkpoint import files, formats, views
from tokenwire_server.checkpoint.formats import CheckpointFormat
from tokenwire_server.checkpoint.kinds import refuse_unserved_kind
from tokenwire_server.checkpoint.modules import module_files
from tokenwire_server.checkpoint.sources import Address, Source, open_source
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

_CONTEXT_KEYS = (
    *("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "max_target_positions",
)
_MISTRAL_SHAPE_KEYS = ("dim", "n_layers", "n_heads", "vocab_size")
_MISTRAL_CONTEXT_GUESS = 128_000  # The same as vLLM's.


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    """A folder with only the chosen format's files, in plain UTF-8, for libraries to read."""
    original: Path
    """The folder as the operator knows it, with the files of every format."""
    format: CheckpointFormat
    reason: str
    config: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    weights: Sequence[Path] = ()
    address: Address | None = None
    """The hub name or folder to give a library, unless files there had to be repaired or hidden."""

    @property
    def commit(self) -> str:
        """Empty unless the files are a snapshot in the hub's cache, whose folder has that name."""
        return self.original.name if self.original.parent.name == "snapshots" else ""

    @property
    def vocab_size(self) -> int | None:
        return self.setting("vocab_size")

    @property
    def context_length(self) -> int | None:
        return min(filter(None, map(self.setting, _CONTEXT_KEYS)), default=None)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        configs = (self.config, self.config.get("text_config") or {}, self.generation_config)
        ids = (_whole_number(value) for config in configs for value in _eos_values(config))
        return frozenset(value for value in ids if value is not None and value >= 0)

    @property
    def has_vision(self) -> bool:
        if self.format is CheckpointFormat.HUGGINGFACE:
            return bool(self.config.get("vision_config"))
        nested = (self.config.get("multimodal") or {}).get("vision_encoder_args")
        return bool(self.config.get("vision_encoder") or nested)

    @property
    def image_token_ids(self) -> set[int]:
        """The ids whose places the model fills with pixels."""
        keys = (f"{kind}_token_{name}" for kind in ("image", "video") for name in ("id", "index"))
        return {token_id for key in keys if (token_id := self.setting(key)) is not None}

    def setting(self, key: str) -> int | None:
        """An integer of the language model's config."""
        return _setting(self.config, key)


def resolve(
    model: str,
    *,
    revision: str | None = None,
    format: CheckpointFormat | None = None,
    weights: bool = True,
    all_tokenizers: bool = False,
) -> Checkpoint:
    """Downloads only the chosen format's files.

    Args:
        format: Overrides the decision.
        weights: Whether an engine will load the model.
        all_tokenizers: Also get the other format's small files, for a backend chosen by hand.
    """
    source = open_source(model, revision)
    format, reason = (
        (format, "--checkpoint-format says so") if format else formats.decide(source.files)
    )
    log.info("Reading %s in the %s format: %s", model, format, reason)
    if weights:
        _require_model_files(source, format)
    of_format = formats.small_files_of(source.files, format)
    small = formats.small_files(source.files) if all_tokenizers else of_format
    folder = source.fetch(small)

    def read(name: str) -> dict[str, Any]:
        return files.read_json(folder / name) if name in of_format else {}

    config, generation_config = read(format.config_file), read("generation_config.json")
    _check_numbers(config, folder / format.config_file)
    _check_numbers(generation_config, folder / "generation_config.json")
    rewritten = {
        name: files.read_text(folder / name)
        for name in of_format
        if re.fullmatch(r"[^/]*\.(json|jinja)", name) and not files.is_plain_utf8(folder / name)
    }
    if format is CheckpointFormat.MISTRAL and "params.json" in of_format:
        key, published = "max_position_embeddings", config
        length = config.get(key) or _setting(read("config.json"), key)
        config = _complete_params(config, folder / "params.json", weights, length)
        # vLLM fails without head_dim, and knows max_seq_len only as a cap on its own guess.
        is_longer = config[key] > (length or _MISTRAL_CONTEXT_GUESS)
        if is_longer or config.get("head_dim") != published.get("head_dim"):
            rewritten["params.json"] = json.dumps(config)
    has_modules = weights and "modules.json" in of_format
    if weights and not has_modules:  # With modules.json, any model's encoder can be used.
        refuse_unserved_kind(model, config)
    shards = fetch_weights(source, format) if weights else []
    in_modules = module_files(folder, source.files) if has_modules else []
    if in_modules:
        source.fetch(in_modules)
    subfolders = {name.partition("/")[0] for name in in_modules}
    repaired = {
        n: clean for n in subfolders if (clean := views.clean_folder(folder / n)) != folder / n
    }
    mistral_weights = (
        [] if format is CheckpointFormat.MISTRAL else formats.mistral_weights_anywhere(source.files)
    )
    of_other_format = formats.small_files(source.files) - of_format
    of_other_format.update(formats.weight_files(source.files, format.other))
    of_other_format.update(name.partition("/")[0] for name in mistral_weights)
    hidden = {name for name in of_other_format if (folder / name).exists()}
    changed: dict[str, str | Path] = {**rewritten, **repaired}
    view = views.view_of(folder, hidden, changed) if hidden or changed else folder
    address = source.address if shards and not changed and not mistral_weights else None
    return Checkpoint(view, folder, format, reason, config, generation_config, shards, address)


def resolve_tokenizer(name: str) -> Path:
    """The file, folder or hub repository that --tokenizer names."""
    if (path := Path(name).expanduser()).is_file():
        return path.absolute()
    source = open_source(name, None)
    return source.fetch(formats.small_files(source.files))


def _require_model_files(source: Source, format: CheckpointFormat) -> None:
    def refuse(name: str) -> NoReturn:
        other = format.other
        if other.config_file in source.files and formats.weight_files(source.files, other):
            advice = f"Its other format is complete: use --checkpoint-format {other}."
        else:
            advice = "Add the file, or serve only the tokenizer with --engine none."
        raise StartupError(f"{source.describe_missing(name)}. {advice}")

    if format.config_file not in source.files:
        refuse(format.config_file)
    if not formats.weight_files(source.files, format):
        refuse(format.weights_file)


def fetch_weights(source: Source, format: CheckpointFormat) -> list[Path]:
    names = formats.weight_files(source.files, format)
    indexes = [name for name in names if name.endswith(".index.json")]
    shards = set(names) - set(indexes)
    if indexes:
        index = files.read_json(source.fetch(indexes) / indexes[0])
        shards = set((index.get("weight_map") or {}).values()) or shards
    elif numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\.\w+)", names[0]):
        stem, number, suffix, count = numbered.groups()
        shards |= {f"{stem}{i:0{len(number)}}{suffix}" for i in range(1, int(count) + 1)}
    if missing := sorted(shards - source.files) or ([] if shards else [format.weights_file]):
        raise StartupError(f"{source.describe_missing(missing[0])}. Download it again.")
    folder = source.fetch(shards)
    paths = [folder / name for name in sorted(shards)]
    for path in paths:
        if path.suffix == ".safetensors":
            files.read_safetensors_header(path)
    return paths


def _setting(config: Mapping[str, Any], key: str) -> int | None:
    return _whole_number((config.get("text_config") or {}).get(key, config.get(key)))


def _whole_number(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, int) else None


def _eos_values(config: Mapping[str, Any]) -> list[Any]:
    value = config.get("eos_token_id")
    return value if isinstance(value, list) else [value]


def _check_numbers(config: Mapping[str, Any], path: Path) -> None:
    values = [(key, config.get(key)) for key in (*_MISTRAL_SHAPE_KEYS, *_CONTEXT_KEYS)]
    for key, value in values + [("eos_token_id", value) for value in _eos_values(config)]:
        if isinstance(value, str):
            raise StartupError(f"{path}: {key} must be a number, not the text {value!r}.")


def _complete_params(
    params: Mapping[str, Any], path: Path, weights: bool, context_length: int | None
) -> dict[str, Any]:
    """Fills in what old files omit. `context_length` is max_position_embeddings, if known."""
    if weights and (missing := [key for key in _MISTRAL_SHAPE_KEYS if not params.get(key)]):
        raise StartupError(f"{path} lacks {', '.join(missing)}. Download it again.")
    params = dict(params)
    if weights and not params.get("head_dim"):
        params["head_dim"] = params["dim"] // params["n_heads"]
    if not (context_length := context_length or params.get("max_seq_len")):
        log.warning(
            "%s states no context length; assuming %d. Set --max-model-len if it is lower.",
            path,
            _MISTRAL_CONTEXT_GUESS,
        )
    params["max_position_embeddings"] = context_length or _MISTRAL_CONTEXT_GUESS
    return params
