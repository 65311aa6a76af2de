"""Reads a model's files in the usual encodings, with errors that name the broken file."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire_server.startup import StartupError, one_line

_LFS_POINTER = b"version https://git-lfs"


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
    """Reads UTF-8, or UTF-16 as Windows tools save it. A byte order mark is dropped."""
    try:
        return data.decode(json.detect_encoding(data))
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
    return json.detect_encoding(read_bytes(path, 4)) == "utf-8"


class TensorEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]


def read_safetensors_header(path: Path) -> dict[str, TensorEntry]:
    """Also catches an interrupted download, before an engine spends minutes on it."""
    header_size = int.from_bytes(read_bytes(path, 32)[:8], "little")
    size = path.stat().st_size
    try:
        header = json.loads(read_bytes(path, 8 + min(header_size, 1 << 27))[8:])
        header.pop("__metadata__", None)
        ends = [entry["data_offsets"][1] for entry in header.values()]
        entries = {
            name: TensorEntry(entry["dtype"], tuple(entry["shape"]))
            for name, entry in header.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StartupError(f"{path} is not a safetensors file. Download it again.") from None
    if size < (expected := 8 + header_size + max(ends, default=0)):
        raise StartupError(f"{path} has {size} of its {expected} bytes. Download it again.")
    return entries


def read_tensor_entries(path: Path) -> dict[str, TensorEntry]:
    """For a safetensors file or one of PyTorch's. No weights are kept in memory."""
    if path.suffix == ".safetensors":
        return read_safetensors_header(path)
    import torch

    try:
        tensors = torch.load(path, map_location="meta", weights_only=True)
        return {
            name: TensorEntry(str(tensor.dtype), tuple(tensor.shape))
            for name, tensor in tensors.items()
        }
    except Exception as error:
        raise StartupError(f"{path.name} cannot be read: {one_line(error)}") from None
