"""The parts of a request that were not applied, which a header names so that none goes unseen."""

import re
from collections.abc import Container, Mapping
from typing import Any
from urllib.parse import quote

from tokenwire.errors import UnsupportedError
from tokenwire.wire.fields import Fields

HEADER = b"x-tokenwire-ignored"
_MOST_NAMES = 24  # With their length, this keeps the header within the 4 KB that proxies allow.
_LONGEST_NAME = 100
_INDEX = re.compile(r"\[\d+\]")


class Ignored(dict[str, None]):
    def add(self, path: str) -> None:
        """The same field in each element of an array is named once."""
        if len(self) <= _MOST_NAMES:
            self[quote(_INDEX.sub("[]", path[:1000]), safe="[]:")[:_LONGEST_NAME]] = None

    def add_others(self, fields: Fields, applied: Container[str]) -> None:
        """Adds the keys that are not among `applied`, unless their values are empty."""
        for key, value in fields.data.items():
            if key not in applied and value not in (None, "", [], {}):
                self.add(fields.path(key))

    def header(self) -> tuple[bytes, bytes]:
        names = [*self][:_MOST_NAMES] + ["..."] * (len(self) > _MOST_NAMES)
        return HEADER, ", ".join(names).encode()


def refuse_unsupported(body: Fields, neutral: Mapping[str, Any]) -> None:
    """For fields that would change the answer. `neutral` has for each the value that would not."""
    for key in sorted(neutral.keys() & body.data.keys()):
        value = body.data[key]
        is_empty = value is False or value in ([], {}, "")
        if value is not None and value != neutral[key] and not (is_empty and neutral[key] is None):
            raise UnsupportedError("is not supported", field=body.path(key))
