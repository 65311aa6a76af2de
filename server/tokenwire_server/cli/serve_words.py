"""Groups the words of a `serve` command line, or of its --config file, into flags with values."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_type_hints

from tokenwire_server.app.settings import SERVE_FLAGS, ServeSettings, flag_of
from tokenwire_server.cli import vllm_flags
from tokenwire_server.startup import StartupError, one_line

OWN = SERVE_FLAGS | {"--help"}
TAKES_SEVERAL = {"--api-key", "--served-model-name", "--allowed-media-domains", "--lora-modules"}
SWITCHES = {flag_of(name) for name, kind in get_type_hints(ServeSettings).items() if kind is bool}
SWITCHES |= {"--help", *vllm_flags.SWITCHES}
_NEGATIONS = {
    negation: flag
    for flag in SWITCHES
    for prefix, opposite in (
        ("--", "--no-"),
        ("--enable-", "--disable-"),
        ("--disable-", "--enable-"),
    )
    if flag.startswith(prefix) and (negation := opposite + flag.removeprefix(prefix))
}
_REPEATABLE = {"--cors-origin", "--tokenizer-option", "--lora", "--admin-key"}
_LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]")


@dataclass
class Given:
    """One flag as it was given."""

    flag: str
    """In its usual spelling: with dashes, and without a short form or a dotted key."""
    values: list[str] = field(default_factory=list)
    key: str = ""
    """The `a.b` of --flag.a.b, which sets one entry of a JSON value."""
    words: list[str] = field(default_factory=list)
    """What was typed, for vLLM's parser."""
    is_negated: bool = False
    """A switch that is turned off, as in --no-NAME."""
    is_engines: bool = False
    """Whether it goes to vLLM's engine as it is."""


def group(words: list[str]) -> tuple[list[str], list[Given]]:
    """Returns the words that belong to no flag, and the flags."""
    loose: list[str] = []
    flags: list[Given] = []
    rest = words[::-1]
    while rest:
        word = rest.pop()
        if not _LOOKS_LIKE_FLAG.match(word):
            loose.append(word)
            continue
        name, has_value, value = word.partition("=")
        name, _, key = name.partition(".")
        name = vllm_flags.SHORT.get(name, name.replace("_", "-"))
        if name in _NEGATIONS:
            flags.append(Given(_NEGATIONS[name], is_negated=True))
            continue
        given = Given(name, [value] if has_value else [], key, [word])
        given.is_engines = name not in OWN and name not in vllm_flags.KNOWN
        if not has_value and name not in SWITCHES:
            # A value of ours may start with a dash. The engine's flags have any number of values.
            if rest and (name in OWN or not _LOOKS_LIKE_FLAG.match(rest[-1])):
                given.values.append(rest.pop())
            takes_more = given.is_engines or name in TAKES_SEVERAL
            while takes_more and rest and not _LOOKS_LIKE_FLAG.match(rest[-1]):
                given.values.append(rest.pop())
            given.words += given.values
        flags.append(given)
    return loose, flags


def read_config(path: Path) -> list[Given]:
    """Reads a YAML file whose keys are flags, as `vllm serve --config` does."""
    import yaml

    from tokenwire_server.checkpoint.files import read_text

    try:
        config = yaml.safe_load(read_text(path)) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise StartupError(f"{path} is not valid YAML: {one_line(error)}") from None
    if not isinstance(config, dict):
        raise StartupError(f"{path} must have a line such as `port: 8000` for each flag.")
    flags = []
    for key, value in config.items():
        name, dot, entry = str(key).partition(".")
        name = name.replace("_", "-") + dot + entry
        # An empty key usually means a secret that failed to load, not a wish for no key.
        if name in ("api-key", "api-key-file") and value in (None, []):
            raise StartupError(f"{path}: {key} is empty. Give it a value, or remove the line.")
        loose, own = group(_as_words(name, value))
        if loose or any(given.flag == "--config" for given in own):
            raise StartupError(f"{path}: {key} cannot be {value!r}.")
        flags += own
    return flags


def _as_words(name: str, value: object) -> list[str]:
    flag = f"--{name}"
    if value is None and name == "tokenizer-backend":  # To YAML, this backend's name is no value.
        return [flag, "null"]
    if value is None or value == []:
        return []
    if isinstance(value, bool) and "." not in name:
        return [flag if value else f"--no-{name}"]
    if isinstance(value, list) and flag in _REPEATABLE:
        return [f"{flag}={item}" for item in value]
    if isinstance(value, list) and (flag in TAKES_SEVERAL or flag not in vllm_flags.KNOWN):
        return [flag, *map(_as_text, value)]
    return [flag, _as_text(value)]


def _as_text(value: object) -> str:
    if not isinstance(value, dict | list | bool):
        return str(value)
    try:
        return json.dumps(value, default=str)
    except (TypeError, ValueError) as error:
        raise StartupError(f"The config file has a value that cannot be JSON: {error}.") from None
