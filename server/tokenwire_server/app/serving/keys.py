"""Finds the keys that the server demands, and follows their file. No error quotes a key."""

import asyncio
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import read_text
from tokenwire_server.intake.keys import Keys
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

_COMMENT = re.compile(r"(^|\s)#.*")  # Inside a key, the sign is part of the key.
_NAME = re.compile(r"[\w.@-]{1,64}", re.ASCII)
_LOOK_SECONDS = 0.5


def api_keys(settings: ServeSettings) -> dict[str, str]:
    """Each key, with its name or an empty string."""
    keys = {_checked(key, "--api-key"): "" for key in settings.api_key or ()}
    if settings.api_key_file:
        keys |= _read_key_file(settings.api_key_file)
    if not keys and "VLLM_API_KEY" in os.environ:
        if key := os.environ["VLLM_API_KEY"]:
            keys = {_checked(key, "VLLM_API_KEY"): ""}
        else:  # Compose files for vLLM often pass it on unset, and vLLM then needs no key.
            log.warning("VLLM_API_KEY is set but empty, so this server demands no key")
    return keys


def admin_keys(settings: ServeSettings, ordinary: Collection[str]) -> list[str]:
    keys = [_checked(key, "--admin-key") for key in settings.admin_key or ()]
    if not set(keys).isdisjoint(ordinary):
        raise StartupError("--admin-key is also an ordinary key. Give it one of its own.")
    return keys


async def follow_key_file(settings: ServeSettings, first: dict[str, str], keys: Keys) -> NoReturn:
    """A change counts once two readings agree, so a file that is half written never does."""
    earlier: dict[str, str] | str = first
    settled = earlier
    while True:
        await asyncio.sleep(_LOOK_SECONDS)
        found = await asyncio.to_thread(_keys_or_problem, settings)
        if found == earlier != settled:
            if isinstance(settled := found, str):
                log.error("The keys stay as they were: %s", found)
            else:
                keys.replace(settled)
                log.info("The key file has changed, and there are now %d keys", len(found))
        earlier = found


def _keys_or_problem(settings: ServeSettings) -> dict[str, str] | str:
    try:
        admin_keys(settings, keys := api_keys(settings))
    except StartupError as error:
        return str(error)
    return keys


def _read_key_file(path: Path) -> dict[str, str]:
    keys: dict[str, str] = {}
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if not (words := _COMMENT.sub("", line).split()):
            continue
        source, name = f"{path}, line {number}", " ".join(words[1:])
        if name and not _NAME.fullmatch(name):
            raise StartupError(
                f"{source}: a key may be followed by one name, of up to 64 letters, digits, "
                "or the signs . _ @ -"
            )
        if keys.setdefault(_checked(words[0], source), name) != name:
            raise StartupError(f"{source}: an earlier line has this key under another name.")
    if not keys:
        raise StartupError(f"--api-key-file {path} has no keys.")
    return keys


def _checked(key: str, source: str) -> str:
    if not re.fullmatch(r"[!-~]+", key):
        raise StartupError(f"{source}: a key must be printable ASCII, without spaces.")
    return key
