"""Checks that a folder holds new weights for the served model, from its files' headers alone."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenwire.errors import InvalidRequestError
from tokenwire_server.checkpoint import files, formats
from tokenwire_server.checkpoint.files import TensorEntry
from tokenwire_server.checkpoint.resolve import Checkpoint, fetch_weights
from tokenwire_server.checkpoint.sources import open_source
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.names import is_for_drafting, is_never_read

_HEAD = "lm_head.weight"
_FLOATS = {"F64", "F32", "F16", "BF16"}
# Settings that change what the weights mean, and that no tensor's shape shows.
_SETTINGS = ("num_attention_heads", "n_heads", "rope_theta", "hidden_act", "tie_word_embeddings")


class UpdateChecker:
    def __init__(self, served: Checkpoint) -> None:
        """Reads the served tensors' headers now, since a trainer may overwrite the files."""
        self.served = served
        is_readable = served.weights and served.weights[0].suffix == ".safetensors"
        self.obstacle = "" if is_readable else "the model was not started from safetensors files"
        self.tensors = _tensors_of(served) if is_readable else {}

    @property
    def is_tied(self) -> bool:
        return bool(_setting(self.served.config, "tie_word_embeddings"))

    def check(self, path: str, reloads_draft: bool = False) -> Checkpoint:
        """`reloads_draft` says that the engine reads a speculative draft from the folder too."""
        try:
            return self._checked(Path(path).expanduser().absolute(), reloads_draft)
        except (StartupError, OSError, RuntimeError) as error:
            raise InvalidRequestError(str(error), field="path") from None

    def _checked(self, folder: Path, reloads_draft: bool) -> Checkpoint:
        served = self.served
        if not folder.is_dir():
            raise StartupError(f"{folder} is not a folder on the server's machine.")
        source = open_source(str(folder), None)
        names = formats.weight_files(source.files, served.format)
        if not any(name.endswith(".safetensors") for name in names):
            raise StartupError(f"{folder} has no {served.format.weights_file}, whole or in shards.")
        shards = fetch_weights(source, served.format)
        # Engines differ in which files they would read, so the folder must hold only one set.
        present = {path.name for path in folder.glob("*.safetensors")}
        is_mixed = served.format.weights_file in present and len(present & {*names}) > 1
        has_index = any(name.endswith(".index.json") for name in names)
        if is_mixed or (len(present) > len(shards) and not has_index):
            raise StartupError(
                f"{folder} has other safetensors files too. Keep one set of weights."
            )
        update = replace(served, folder=folder, original=folder, weights=shards, address=None)
        self._compare(_tensors_of(update), reloads_draft)
        config = files.read_json(folder / served.format.config_file)
        for key in _SETTINGS:
            old, new = _setting(served.config, key), _setting(config, key)
            if None not in (old, new) and old != new:
                raise StartupError(f"Its {key} is {new}, and the served model's is {old}.")
        return update

    def _compare(self, tensors: Mapping[str, TensorEntry], reloads_draft: bool) -> None:
        # A head that is tied to the embeddings is saved by some programs and not by others.
        heads = [name for name in self.tensors if name.endswith(_HEAD)]
        if not heads:
            heads = [name for name in tensors if name.endswith(_HEAD)]
        elif not self.is_tied:
            heads = []
        # transformers leaves these out when it saves a model.
        drafts = {name for name in (*self.tensors, *tensors) if is_for_drafting(name, self.served)}
        if missing := sorted(self.tensors.keys() - tensors.keys() - {*heads} - drafts):
            raise StartupError(f"It lacks {len(missing)} of the model's tensors: {missing[0]}.")
        if reloads_draft and (missing := sorted(drafts - tensors.keys())):
            raise StartupError(
                f"It lacks {missing[0]}, and the engine reloads its speculative draft from the "
                "same folder. Copy the draft's tensors into it."
            )
        if extra := sorted(tensors.keys() - self.tensors.keys() - {*heads} - drafts):
            raise StartupError(f"It has {len(extra)} tensors that the model has not: {extra[0]}.")
        for name in sorted(tensors.keys() & self.tensors.keys()):
            old, new = self.tensors[name], tensors[name]
            if old.shape != new.shape:
                raise StartupError(f"{name} has the shape {new.shape}; the model's is {old.shape}.")
            if old.dtype != new.dtype and not {old.dtype, new.dtype} <= _FLOATS:
                raise StartupError(f"{name} has the type {new.dtype}; the model's is {old.dtype}.")


def _tensors_of(checkpoint: Checkpoint) -> dict[str, TensorEntry]:
    tensors: dict[str, TensorEntry] = {}
    for path in checkpoint.weights:
        tensors |= files.read_safetensors_header(path)
    return {name: entry for name, entry in tensors.items() if not is_never_read(name, checkpoint)}


def _setting(config: Mapping[str, Any], key: str) -> Any:
    text = config.get("text_config") or config
    places = (text, text.get("rope_parameters"), config) if isinstance(text, dict) else ()
    return next((place[key] for place in places if isinstance(place, dict) and key in place), None)
