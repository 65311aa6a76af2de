"""Compares the embedding tables and heads that two weights files hold, a few rows at a time."""

import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire_server.startup import StartupError, one_line

_VALUES_AT_ONCE = 1 << 22


class Table(NamedTuple):
    path: Path
    name: str


def first_difference(one: Table, other: Table, shape: tuple[int, ...]) -> int | None:
    """The first row that differs by more than rounding. Both tables must have this shape."""
    tables, step = (_mapped(one), _mapped(other)), max(_VALUES_AT_ONCE // max(shape[1], 1), 1)
    for start in range(0, shape[0], step):
        is_same = _same_rows(*(table[start : min(start + step, shape[0])] for table in tables))
        if not is_same.all():
            return start + int(is_same.int().argmin())
    return None


def _mapped(table: Table) -> Any:
    """Rows are read from the file only when they are asked for."""
    import safetensors
    import torch

    try:
        if table.path.suffix == ".safetensors":
            file: Any = safetensors.safe_open(table.path, "pt")
            return file.get_slice(table.name)
        is_zip = zipfile.is_zipfile(table.path)  # The oldest format cannot be mapped.
        return torch.load(table.path, "cpu", weights_only=True, mmap=is_zip)[table.name]
    except Exception as error:
        raise StartupError(f"{table.path.name} cannot be read: {one_line(error)}") from None


def _same_rows(one: Any, other: Any) -> Any:
    """Training may have held a table in a third dtype, so each is tried."""
    import torch

    halves = (torch.bfloat16, torch.float16)
    if {one.dtype, other.dtype} == set(halves):  # Each may be rounded from a table in float32.
        return torch.isclose(one.float(), other.float(), rtol=2**-8 + 2**-10, atol=2**-24).all(1)
    is_same = (one == other).all(1)
    for dtype in halves:
        if not is_same.all():
            is_same |= (one.to(dtype).to(other.dtype) == other).all(1)
            is_same |= (other.to(dtype).to(one.dtype) == one).all(1)
    return is_same
