"""Groups the words of a `serve` command line, or of its --config file, into flags with values."""

import re
from dataclasses import dataclass, field
from typing import get_type_hints

from tokenwire_server.app.settings import SERVE_FLAGS, ServeSettings, flag_of
from tokenwire_server.cli import vllm_flags

OUR_FLAGS = SERVE_FLAGS | {"--help"}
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
_LOOKS_LIKE_FLAG = re.compile(r"--?[A-Za-z]")
# After `--admin-key $UNSET`, the next flag must not become the key.
_SURELY_A_FLAG = re.compile(
    rf"(--[a-z][a-z0-9_.-]*|-O\d|({'|'.join(vllm_flags.ALL_SHORT)})(\.[^=]+)?)(=|$)"
)


@dataclass
class GivenFlag:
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
    is_for_engine: bool = False
    """Whether it goes to vLLM's engine as it is."""


def group(words: list[str]) -> tuple[list[str], list[GivenFlag]]:
    """Returns the words that belong to no flag, and the flags."""
    loose: list[str] = []
    flags: list[GivenFlag] = []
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
            flags.append(GivenFlag(_NEGATIONS[name], is_negated=True))
            continue
        given = GivenFlag(name, [value] if has_value else [], key, [word])
        given.is_for_engine = name not in OUR_FLAGS and name not in vllm_flags.KNOWN
        if not has_value and name not in SWITCHES:
            # A value of ours may start with a dash. The engine's flags have any number of values.
            next_flag = _SURELY_A_FLAG if name in OUR_FLAGS else _LOOKS_LIKE_FLAG
            if rest and not next_flag.match(rest[-1]):
                given.values.append(rest.pop())
            takes_more = given.is_for_engine or name in TAKES_SEVERAL
            while takes_more and rest and not _LOOKS_LIKE_FLAG.match(rest[-1]):
                given.values.append(rest.pop())
            given.words += given.values
        flags.append(given)
    return loose, flags
