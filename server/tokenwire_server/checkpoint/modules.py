"""modules.json, in which sentence-transformers lists the steps from tokens to a vector."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from tokenwire_server.checkpoint.files import parse_json, read_text
from tokenwire_server.startup import StartupError


class Module(NamedTuple):
    class_path: str
    path: str
    """The subfolder with its files."""

    @property
    def kind(self) -> str:
        """The class's name without its package, which has changed between releases."""
        return self.class_path.rpartition(".")[2]


def read_modules(folder: Path) -> list[Module]:
    if not (path := folder / "modules.json").is_file():
        return []
    try:
        entries = parse_json(read_text(path), path)
        return [Module(entry["type"].strip(), entry.get("path") or "") for entry in entries]
    except (LookupError, TypeError, AttributeError):
        raise StartupError(f"{path} must be a list of modules, each with a type.") from None


def module_files(folder: Path, files: Collection[str]) -> list[str]:
    """The files in the modules' subfolders. Without them, vLLM silently pools the first token."""
    subfolders = {module.path for module in read_modules(folder)} - {""}
    return [name for name in files if name.partition("/")[0] in subfolders and "/" in name]
