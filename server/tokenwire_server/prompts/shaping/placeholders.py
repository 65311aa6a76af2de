"""Finds out what a renderer writes for an image, by rendering samples with and without one."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tokenwire_server.chat.conversation import Conversation, Image, Part, TextPart
from tokenwire_server.chat.probes import PROBE_TOOL, SampleRenderer, probe_content
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import control_ids

_IMAGE_ROLES = ("user", "tool")


class Placeholder(NamedTuple):
    ids: list[int]
    roles: frozenset[str]
    """The roles in whose messages an image is shown."""


def find_placeholder(
    render: Callable[[Conversation], Prompt], tokenizer: Tokenizer
) -> Placeholder | None:
    encode = SampleRenderer[list[int]](lambda sample: list(render(sample).ids), [])

    def ids_of(role: str, *content: Part) -> list[int]:
        tools = [PROBE_TOOL] if role == "tool" else []
        return encode(replace(probe_content(role, list(content)), tools=tools))

    one, image, two = TextPart("one"), Image(b""), TextPart("two")
    ids = _added(ids_of("user", one, two), ids_of("user", one, image, two), control_ids(tokenizer))
    # Some formats make each part a message, so the image also added the next one's header.
    alone = ids_of("user", image)
    while ids and not _contains(alone, ids):
        ids.pop()
    if not ids:
        return None
    roles = (role for role in _IMAGE_ROLES if _contains(ids_of(role, one, image, two), ids))
    return Placeholder(ids, frozenset(roles))


def _added(plain: list[int], pictured: list[int], markers: frozenset[int]) -> list[int]:
    """The ids from the first marker that only `pictured` has to the last."""
    usual = [token_id for token_id in plain if token_id in markers]
    added = [position for position, token_id in enumerate(pictured) if token_id in markers]
    for end in (0, -1):
        while usual and added and usual[end] == pictured[added[end]]:
            del usual[end], added[end]
    return pictured[added[0] : added[-1] + 1] if plain and added and not usual else []


def _contains(ids: list[int], run: list[int]) -> bool:
    return any(ids[start : start + len(run)] == run for start in range(len(ids)))
