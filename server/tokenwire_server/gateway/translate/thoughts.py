"""Encodes a thought as an opaque text, for clients that send back only a signature or the like.

It is encoded, not encrypted: a caller may ask to read its own model's thoughts anyway. Clients save
these texts, so every version must stay readable.
"""

import base64

_VERSION_1 = "tokenwire.1."


def pack(thought: str) -> str:
    return _VERSION_1 + base64.b64encode(thought.encode()).decode()


def unpack(packed: str) -> str | None:
    """None if another server made the text, or if it is damaged."""
    if not packed.startswith(_VERSION_1):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_VERSION_1), validate=True).decode()
    except ValueError:
        return None
