"""The tokens that the files beside a SentencePiece model add to it, rename or make special."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenwire_server.tokenizers.config import declared_tokens, named_tokens, special_spellings

log = logging.getLogger(__name__)

# The order in which transformers numbers the named tokens that have no id yet.
_NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")


class Declared(NamedTuple):
    token_id: int
    special: bool = False
    lstrip: bool = False
    """It swallows the white space before it."""
    rstrip: bool = False
    single_word: bool = False
    """It is not matched inside a word."""


def read_declared(
    config: Mapping[str, Any], folder: Path, pieces: Sequence[str]
) -> dict[str, Declared]:
    """The tokens by spelling. `pieces` are the model's own spellings, by id."""
    entries = declared_tokens(config, folder)
    own = {piece: token_id for token_id, piece in enumerate(pieces) if token_id not in entries}
    found: dict[str, Declared] = {}
    for token_id, entry in entries.items():
        if (actual := own.get(content := entry["content"], token_id)) != token_id:
            log.warning(
                "The config in %s gives %r the id %d, but it keeps the model's own, %d.",
                *(folder, content, token_id, actual),
            )
        found[content] = _with_flags(actual, entry)
    named = named_tokens(config)
    first = [named[key] for name in _NAMES if (key := f"{name}_token") in named]
    listed = special_spellings(config)
    if config.get("extra_ids"):  # T5 numbers its sentinels from the end.
        listed.reverse()
    full = {entry.get("content"): entry for entry in config.values() if isinstance(entry, dict)}
    next_id = max(len(pieces), max(entries, default=0) + 1)
    for content in (*first, *listed):
        if content not in found:
            found[content] = _with_flags(own.get(content, next_id), full.get(content, {}))
            next_id += content not in own
        found[content] = found[content]._replace(special=True)
    return found


def _with_flags(token_id: int, entry: Mapping[str, Any]) -> Declared:
    return Declared(token_id, *(bool(entry.get(flag)) for flag in Declared._fields[1:]))
