"""Tells vLLM where the model and its tokenizer are, so that it reads the files that we chose."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenwire_server.checkpoint import Checkpoint, CheckpointFormat, mistral_tokenizer_file
from tokenwire_server.checkpoint.formats import weight_files
from tokenwire_server.checkpoint.sources import Address
from tokenwire_server.checkpoint.views import clean_folder, is_view, lasting_copy
from tokenwire_server.engines.vllm.launch.arguments import import_vllm
from tokenwire_server.tokenizers.config import read_tokenizer_config
from tokenwire_server.tokenizers.traits import Traits

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    checkpoint: Checkpoint
    tokenizer_path: Path
    tokenizer_backend: str
    tokenizer_traits: Traits


def file_values(files: ModelFiles, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The engine arguments about files. Wherever vLLM's guess is right, they are left unset.

    That matters for formats, because a speculative draft model inherits whichever is named.
    """
    checkpoint, folder = files.checkpoint, _tokenizer_folder(files)
    address = _model_address(checkpoint, flags)
    names = [entry.name for entry in folder.iterdir()]
    mode = _tokenizer_mode(files, names)
    can_load_tokenizer = (
        mode == "mistral"
        or "tokenizer.json" in names
        or files.tokenizer_traits.loads_through_vllm
        or (flags.get("trust_remote_code") and "auto_map" in read_tokenizer_config(folder))
    )
    values = {
        "model": address.name,
        "revision": address.revision,
        "tokenizer_mode": "auto" if mode == _guessed_mode(names) else mode,
        "skip_tokenizer_init": not can_load_tokenizer,
    }
    # Unless it is told otherwise, vLLM reads the tokenizer where it reads the model.
    is_published = address == checkpoint.address
    if folder != checkpoint.folder and not (is_published and folder == checkpoint.original):
        values["tokenizer"] = _stable_path(folder)
    if checkpoint.format is CheckpointFormat.MISTRAL and not checkpoint.weights:
        values["config_format"] = "mistral"  # vLLM would go by the weights.
    return values


def _model_address(checkpoint: Checkpoint, flags: Mapping[str, Any]) -> Address:
    """The published name if possible, which every node resolves and which never changes."""
    # Any other loader than the default would read a dual repository's Hugging Face weights.
    may_mix_formats = "load_format" in flags and checkpoint.format is CheckpointFormat.MISTRAL
    if checkpoint.address and not may_mix_formats:
        return checkpoint.address
    return Address(_stable_path(checkpoint.folder))


def _tokenizer_folder(files: ModelFiles) -> Path:
    """Our tokenizer's folder if vLLM can load it, else the model's, which some models need."""
    path, mode = files.tokenizer_path, files.tokenizer_traits.vllm_mode
    if not mode or path == files.checkpoint.folder:
        return files.checkpoint.folder
    if path.is_dir():
        return clean_folder(path)
    # vLLM takes only a folder, and finds the tokenizer in it by the file's name.
    if path.suffix != ".json":
        name = "tokenizer.model" + path.name.rpartition(".model")[2]
    elif mode == "mistral" or mistral_tokenizer_file([path.name]):
        name = "tekken.json"
    else:
        name = "tokenizer.json"
    return clean_folder(path.parent, main=(path, name))


def _tokenizer_mode(files: ModelFiles, names: list[str]) -> str:
    """The kind of tokenizer that vLLM should load from a folder with these file names."""
    backend_mode = files.tokenizer_traits.vllm_mode
    if backend_mode == "hf" or not mistral_tokenizer_file(names):
        return "hf"
    prefers_mistral = (
        backend_mode == "mistral" or files.checkpoint.format is CheckpointFormat.MISTRAL
    )
    return "mistral" if prefers_mistral or "tokenizer.json" not in names else "hf"


def _guessed_mode(names: list[str]) -> str:
    """What vLLM's mode `auto` means for a folder, unless the model has a mode of its own."""
    has_tokenizer = any(
        name == "tekken.json" or name.startswith("tokenizer.model.v") for name in names
    )
    return "mistral" if has_tokenizer and weight_files(names, CheckpointFormat.MISTRAL) else "hf"


def _stable_path(folder: Path) -> str:
    """vLLM caches compiled code by the model's path. A view's path is random, so it is copied."""
    if not is_view(folder):
        return str(folder)
    import_vllm()
    from vllm import envs

    try:
        return str(lasting_copy(folder, Path(envs.VLLM_CACHE_ROOT) / "tokenwire"))
    except OSError as error:
        log.warning("vLLM will compile anew at each start, as its cache is not writable: %s", error)
        return str(folder)
