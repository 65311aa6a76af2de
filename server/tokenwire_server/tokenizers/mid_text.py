"""Encodes a piece from the middle of a text, without the space that SentencePiece puts first."""

from collections.abc import Callable, Mapping


def ids_in_mid_text(
    data: bytes, encode: Callable[[str], list[int]], pieces: Mapping[int, bytes]
) -> list[int] | None:
    """The ids that spell exactly these bytes. None if `encode` gives no such ids."""
    for lead in ("", "\n"):  # A line break takes the place of an added leading space.
        ids = encode(lead + data.decode(errors="ignore"))
        for start in range(3):
            if b"".join(pieces[token_id] for token_id in ids[start:]) == data:
                return ids[start:]
    return None
