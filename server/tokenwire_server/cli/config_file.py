"""Reads the YAML file of `serve --config`, whose keys are flags.

It works on YAML's nodes, because loading a value would turn a key such as 0123456 into a number.
The file may hold secrets, so an error gives a line's number and never its value.
"""

import json
from pathlib import Path

import yaml

from tokenwire_server.checkpoint.files import read_text
from tokenwire_server.cli import vllm_flags
from tokenwire_server.cli.serve_words import OUR_FLAGS, SWITCHES, TAKES_SEVERAL, GivenFlag, group
from tokenwire_server.startup import StartupError

_NULL, _BOOLEAN, _TEXT = (f"tag:yaml.org,2002:{kind}" for kind in ("null", "bool", "str"))
_LISTS = {*TAKES_SEVERAL, "--cors-origin", "--tokenizer-option", "--lora", "--admin-key"}
_KEYS = ("--api-key", "--admin-key")
_EMPTY = "is empty. Give it a value, or remove the line"


class _EntryError(Exception):
    """Its text continues a sentence that begins with the entry's name."""


def read_config(path: Path) -> list[GivenFlag]:
    flags = []
    for name, (line, value) in _entries(path).items():
        try:
            loose, given = group(_as_words(f"--{name}", value))
            if loose or any(entry.flag == "--config" for entry in given):
                raise _EntryError("cannot have this value")
        except _EntryError as error:
            raise StartupError(f"{path}, line {line}: {name} {error}.") from None
        flags += given
    return flags


def _entries(path: Path) -> dict[str, tuple[int, yaml.Node]]:
    """The line and the value of each flag, by its name with dashes."""
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        if isinstance(root, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(root)
    except yaml.YAMLError as error:
        line = _line_of(error, text)
        raise StartupError(
            f"{path}, line {line}: this is not valid YAML. A value that starts with a symbol "
            "needs quotes on both sides."
        ) from None
    if root is None:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path} must have a line such as `port: 8000` for each flag.")
    entries = {}
    for key, value in root.value:
        name, dot, inner = str(key.value).partition(".")
        entries[name.replace("_", "-") + dot + inner] = key.start_mark.line + 1, value
    return entries


def _line_of(error: yaml.YAMLError, text: str) -> int:
    if isinstance(error, yaml.reader.ReaderError):
        return text.count("\n", 0, error.position) + 1
    assert isinstance(error, yaml.MarkedYAMLError)
    # The scanner finds an unclosed quote at the end of the file, and its context is the quote.
    opening = error.context_mark if isinstance(error, yaml.scanner.ScannerError) else None
    mark = opening or error.problem_mark
    return mark.line + 1 if mark else 1


def _as_words(flag: str, value: yaml.Node) -> list[str]:
    is_for_engine = flag.partition(".")[0] not in {*OUR_FLAGS, *vllm_flags.KNOWN}
    if value.tag == _BOOLEAN and "." not in flag and (is_for_engine or flag in SWITCHES):
        return [flag if _load(value) else f"--no-{flag[2:]}"]
    if flag in SWITCHES:
        raise _EntryError("must be true or false")
    if not isinstance(value, yaml.SequenceNode) or flag == "--allowed-origins" or "." in flag:
        items = [value]
    elif is_for_engine or flag in _LISTS or flag in vllm_flags.NOT_NEEDED:
        items = value.value
    else:
        raise _EntryError("takes one value, not a list")
    if not items and flag in _KEYS:
        raise _EntryError(_EMPTY)
    texts = [_as_text(flag, item) for item in items]
    if is_for_engine:
        return [flag, *texts] if texts else []
    return [f"{flag}={text}" for text in texts]  # With the sign, a value may start with a dash.


def _as_text(flag: str, value: yaml.Node) -> str:
    if isinstance(value, yaml.ScalarNode):
        if value.value == "null" and flag == "--tokenizer-backend":  # A backend has this name.
            return "null"
        # A blank usually means a secret that failed to load, not a wish for the default.
        if value.tag == _NULL or not value.value.strip():
            raise _EntryError(_EMPTY)
        if value.tag.startswith("!"):
            raise _EntryError("starts with `!`, so it needs quotes")
        if value.tag == _BOOLEAN and flag in ("--admin-key", "--hf-token"):
            raise _EntryError("takes a secret, not true or false")
        if value.tag != _BOOLEAN or "." not in flag:
            return str(value.value)
    elif flag in _KEYS:
        raise _EntryError("must be a key or a list of keys")
    elif flag == "--lora-modules" and isinstance(value, yaml.MappingNode):
        for key, part in value.value:
            if key.value in ("name", "path") and part.tag != _NULL:
                part.tag = _TEXT
    try:
        return json.dumps(_load(value), default=str)
    except (TypeError, ValueError):
        raise _EntryError("has a value that cannot be JSON") from None


def _load(value: yaml.Node) -> object:
    try:
        return yaml.SafeLoader("").construct_document(value)
    except yaml.YAMLError:
        raise _EntryError("is not valid YAML") from None
