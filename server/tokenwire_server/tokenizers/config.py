"""What tokenizer_config.json and --tokenizer-option say about special tokens."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenwire_server.checkpoint import read_json
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Tokenizer

SPECIAL_TOKEN_OPTIONS = frozenset({"special_tokens", "bos_token", "eos_token"})


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:  # Then it supersedes the older file.
        return read_json(folder / "special_tokens_map.json") | config
    return config | read_json(folder / "special_tokens_map.json")


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The spellings of bos_token, eos_token and their like, which chat templates may use."""
    extra = config.get("extra_special_tokens")
    named = {}
    for name, value in {**config, **(extra if isinstance(extra, dict) else {})}.items():
        spelling = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(spelling, str) and spelling:
            named[name] = spelling
    return named


def declared_tokens(config: Mapping[str, Any], folder: Path) -> dict[int, dict[str, Any]]:
    """The added tokens in the order of their ids, each with its `content` and any flags."""
    try:
        older = read_json(folder / "added_tokens.json")
        declared = {int(i): {"content": text} for text, i in older.items()}
        declared |= {int(i): e for i, e in (config.get("added_tokens_decoder") or {}).items()}
        is_valid = all(i >= 0 and isinstance(e["content"], str) for i, e in declared.items())
    except (ValueError, TypeError, KeyError, AttributeError):
        is_valid = False
    if not is_valid:
        raise StartupError(
            f"In {folder}, each token of added_tokens.json and of tokenizer_config.json's "
            "added_tokens_decoder must have an id and a text. Download them again."
        )
    return dict(sorted(declared.items()))


def special_spellings(config: Mapping[str, Any]) -> list[str]:
    """The tokens that are special because the config names or lists them."""
    special = list(named_tokens(config).values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(listed := config.get(key), list):
            special += [item["content"] if isinstance(item, dict) else item for item in listed]
    return special


def integer_option(options: Mapping[str, str], name: str, default: int | None) -> int | None:
    if name not in options:
        return default
    if not options[name].isdecimal():
        raise StartupError(f"--tokenizer-option {name} must be a number, not {options[name]!r}.")
    return int(options[name])


def special_tokens_option(options: Mapping[str, str], first_id: int) -> dict[str, int]:
    """Reads a JSON object of spellings and ids, or a list that is numbered from `first_id`."""
    try:
        given = json.loads(options.get("special_tokens", "[]"))
    except ValueError:
        given = None
    if isinstance(given, list) and all(isinstance(spelling, str) for spelling in given):
        given = {spelling: first_id + index for index, spelling in enumerate(given)}
    if not isinstance(given, dict) or not all(type(value) is int for value in given.values()):
        raise StartupError(
            "--tokenizer-option special_tokens must be JSON, as in "
            """'special_tokens=["<s>","</s>"]' or 'special_tokens={"<s>":50256}'."""
        )
    if min(given.values(), default=first_id) < first_id or len(set(given.values())) < len(given):
        raise StartupError(
            f"--tokenizer-option special_tokens needs distinct ids from {first_id} upwards."
        )
    return given


def apply_bos_and_eos(tokenizer: Tokenizer, names: Mapping[str, str]) -> None:
    """Sets the tokens that `names` gives as bos_token and eos_token. A BOS starts every text."""
    for name in ("bos_token", "eos_token"):
        if name in names:
            if names[name] not in tokenizer.special_tokens:
                raise StartupError(
                    f"The {name} {names[name]!r} is not a special token. Add it with "
                    f"--tokenizer-option 'special_tokens={json.dumps([names[name]])}'."
                )
            setattr(tokenizer, f"{name}_id", tokenizer.special_tokens[names[name]])
    tokenizer.prefix_ids = () if tokenizer.bos_token_id is None else (tokenizer.bos_token_id,)
