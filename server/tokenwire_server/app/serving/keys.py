"""Finds the keys that the server demands. No error quotes a key."""

import logging
import os
import re
from pathlib import Path

from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import read_text
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"(^|\s)#.*")  # Inside a key, the sign is part of the key.


def api_keys(settings: ServeSettings) -> list[str]:
    keys = [_checked(key, "--api-key") for key in settings.api_key or ()]
    if settings.api_key_file:
        keys += _read_key_file(settings.api_key_file)
    if not keys and "VLLM_API_KEY" in os.environ:
        if key := os.environ["VLLM_API_KEY"]:
            keys = [_checked(key, "VLLM_API_KEY")]
        else:  # Compose files for vLLM often pass it on unset, and vLLM then needs no key.
            log.warning("VLLM_API_KEY is set but empty, so this server demands no key")
    return keys


def admin_keys(settings: ServeSettings, ordinary: list[str]) -> list[str]:
    keys = [_checked(key, "--admin-key") for key in settings.admin_key or ()]
    if not set(keys).isdisjoint(ordinary):
        raise StartupError("--admin-key is also an ordinary key. Give it one of its own.")
    return keys


def _read_key_file(path: Path) -> list[str]:
    keys = [
        _checked(key, f"{path}, line {number}")
        for number, line in enumerate(read_text(path).splitlines(), 1)
        if (key := _COMMENT.sub("", line).strip())
    ]
    if not keys:
        raise StartupError(f"--api-key-file {path} has no keys.")
    return keys


def _checked(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise StartupError(f"{source}: a key must be printable ASCII, without spaces.")
    return key
