"""Reads files as people save them, and says which one is broken."""

import atexit
import codecs
import json
import shutil
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from tokenwire_server.startup import StartupError

_LFS_POINTER = b"version https://git-lfs"
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_views: list[Path] = []


def read_bytes(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    if data.startswith(_LFS_POINTER):
        raise StartupError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def decode_text(data: bytes, name: Path | str) -> str:
    """Reads UTF-8, or UTF-16 with a byte order mark. The mark is not part of the text."""
    try:
        return data.decode("utf-16" if data.startswith(_UTF16_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise StartupError(f"{name} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from None


def parse_json(text: str, path: Path | str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise StartupError(f"{path} is not valid JSON: {error.msg} ({where}).") from None


def read_json(path: Path) -> dict[str, Any]:
    """Reads a JSON object. A file that does not exist reads as an empty one."""
    if not path.exists():
        return {}
    data = parse_json(read_text(path), path)
    if not isinstance(data, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return data


def is_plain_utf8(path: Path) -> bool:
    return not read_bytes(path, 4).startswith((codecs.BOM_UTF8, *_UTF16_MARKS))


def check_safetensors(path: Path) -> None:
    """Catches an interrupted download before an engine spends minutes on it."""
    header_size = int.from_bytes(read_bytes(path, 32)[:8], "little")
    size = path.stat().st_size
    try:
        header = json.loads(read_bytes(path, 8 + min(header_size, 1 << 27))[8:])
        ends = [entry["data_offsets"][1] for key, entry in header.items() if key != "__metadata__"]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StartupError(f"{path} is not a safetensors file. Download it again.") from None
    if size < (expected := 8 + header_size + max(ends, default=0)):
        raise StartupError(f"{path} has {size} of its {expected} bytes. Download it again.")


def view_of(folder: Path, hidden: Collection[str], rewritten: Mapping[str, str]) -> Path:
    """A temporary folder of links to `folder`'s entries, for libraries that read it themselves."""
    view = Path(tempfile.mkdtemp(prefix="tokenwire-"))
    _views.append(view)
    for entry in folder.iterdir():
        if entry.name in rewritten:
            (view / entry.name).write_text(rewritten[entry.name], encoding="utf-8")
        elif entry.name not in hidden:
            (view / entry.name).symlink_to(entry.absolute())
    return view


@atexit.register
def remove_views() -> None:
    while _views:
        shutil.rmtree(_views.pop(), ignore_errors=True)


def plain_utf8(path: Path) -> Path:
    """The file itself, or a copy without its byte order mark if it is JSON that has one."""
    if path.suffix != ".json" or is_plain_utf8(path):
        return path
    return view_of(path.parent, (), {path.name: read_text(path)}) / path.name


def clean_folder(folder: Path, main: tuple[Path, str] | None = None) -> Path:
    """The folder with its JSON as plain UTF-8. `main` is a tokenizer file and the name it needs."""
    marked = [path for path in folder.glob("*.json") if path.is_file() and not is_plain_utf8(path)]
    rewritten = {path.name: read_text(path) for path in marked}
    if main is None or main[0].name == main[1]:
        return view_of(folder, (), rewritten) if rewritten else folder
    rivals = {
        main[1],
        *(p.name for pattern in ("*tekken*.json", "*.model*") for p in folder.glob(pattern)),
    }
    view = view_of(folder, rivals, {k: text for k, text in rewritten.items() if k not in rivals})
    (view / main[1]).symlink_to(plain_utf8(main[0]))
    return view
