"""Checks the copies of the embeddings and the head that PEFT saves beside an adapter of them.

PEFT loads such a copy over the base model's table, and vLLM skips it. So they must be equal.
"""

from collections.abc import Mapping
from pathlib import Path

from tokenwire_server.checkpoint.files import TensorEntry, read_tensor_entries
from tokenwire_server.checkpoint.formats import MISTRAL_NAMES
from tokenwire_server.checkpoint.resolve import Checkpoint
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.names import split_wrappers
from tokenwire_server.weights.tables import Table, first_difference

_COPY = ".base_layer.weight"
_EMBEDDINGS = ("embed_tokens", "wte", "embeddings", "word_embeddings", "embed_in")
_UNQUANTIZED = ("F64", "F32", "F16", "BF16", "torch.float32", "torch.float16", "torch.bfloat16")


def is_saved_table(name: str) -> bool:
    return name.endswith((f"lm_head{_COPY}", f"embed_tokens{_COPY}"))


class BaseTables:
    def __init__(self, base: Checkpoint) -> None:
        self._found: dict[str, tuple[Table, TensorEntry]] = {}
        for path in base.weights:
            for name, entry in read_tensor_entries(path).items():
                module = name.removesuffix(".weight")
                module = split_wrappers(MISTRAL_NAMES.get(module, module))[1]
                if module.endswith(("lm_head", *_EMBEDDINGS)) or "lm_head." in module:
                    self._found[module] = Table(path, name), entry

    def check(self, path: Path, saved: Mapping[str, TensorEntry]) -> None:
        """`saved` has the copies in the adapter's file."""
        for name, entry in saved.items():
            module = split_wrappers(name.removesuffix(_COPY))[1]
            table, own = self._table_of(module)
            if entry.shape != own.shape:
                raise StartupError(
                    f"Its saved {module} has the shape {entry.shape}, and the base model's has "
                    f"{own.shape}. The engine would not load it. Merge the adapter."
                )
            if (row := first_difference(Table(path, name), table, own.shape)) is not None:
                raise StartupError(
                    f"Its saved {module} differs from the base model's in row {row}. The engine "
                    "would not load it. Merge the adapter, or serve the model it was trained on."
                )

    def _table_of(self, module: str) -> tuple[Table, TensorEntry]:
        # A head with no tensor at all, not even a packed one, shares the embeddings' weights.
        is_stored = any(name.startswith(module) for name in self._found)
        for found in filter(None, map(self._found.get, [module] if is_stored else _EMBEDDINGS)):
            if found[1].dtype in _UNQUANTIZED and len(found[1].shape) == 2:
                return found
        raise StartupError(
            f"It has a saved {module}, and the base model has no unquantized one to compare it "
            "with. If it was not trained, save the adapter with save_embedding_layers=False."
        )
