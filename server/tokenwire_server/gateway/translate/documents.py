"""Writes an attached text so that the model can tell it from the words around it."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from tokenwire_server.gateway.translate.request_builder import Content

NO_PDF = "PDF documents are not supported; send the text, or the pages as images"


def framed(kind: str, labels: Mapping[str, str | None], body: Sequence[Content]) -> list[Content]:
    """One text, unless the body has images."""
    heading = [f"{label}: {value}" for label, value in labels.items() if value]
    return joined([f"<{kind}>", *heading, *[""] * bool(heading), *body, f"</{kind}>"])


def joined(content: Sequence[Content]) -> list[Content]:
    """Makes the texts between images one, with a line for each."""
    result: list[Content] = []
    for is_text, run in groupby(content, key=lambda part: isinstance(part, str)):
        parts = list(run)
        result += ["\n".join(map(str, parts))] if is_text else parts
    return result
