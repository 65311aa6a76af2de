"""Encodes a rendered prompt whose true control tokens are known."""

import logging
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate

from tokenwire.errors import InvalidRequestError
from tokenwire_server.prompts.id_cache import IdCache
from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.slicing import SLICE, as_list, joined, slices
from tokenwire_server.tokenizers.spellings import Spellings
from tokenwire_server.work import charge

log = logging.getLogger(__name__)

_PROBE_TEXTS = ("word", " two words ", "\n", "\n\nline 12\n", "  ", "é.")


class PromptEncoder:
    """Takes `parts`: texts at even positions, and control tokens at odd ones."""

    def __init__(
        self, tokenizer: Tokenizer, controls: Spellings, literals: Collection[str], cache_bytes: int
    ) -> None:
        self._tokenizer = tokenizer
        self._controls = controls
        self._barred = frozenset(controls.ids.values())
        self._counted = self._barred - {tokenizer.unknown_token_id}
        self.cache: IdCache | None = None
        if cache_bytes:
            used = {marker for text in literals for marker in controls.pattern.findall(text)}
            if self._splitting_is_exact(sorted(used)[:32] or sorted(controls.ids)[:4]):
                self.cache = IdCache(cache_bytes)
            else:
                log.info("The prompt cache is off: this tokenizer's ids depend on distant text")

    def encode(self, parts: list[str], salt: str) -> list[int]:
        if self.cache and (ids := self.encode_in_pieces(parts, salt)) is not None:
            return as_list(ids)
        return self._encode_whole(parts)

    def _encode_whole(self, parts: Sequence[str]) -> list[int]:
        if sum(map(len, parts)) <= 2 * SLICE:
            charge(len(ids := self._encode_at_once(parts)) * 16)
            return ids
        text, ends = "".join(parts), list(accumulate(map(len, parts)))

        def encode(start: int, end: int) -> list[int]:
            """A control token that either end cuts is text, which rules that cut out."""
            sliced = [""]
            for index in range(bisect_right(ends, start), bisect_left(ends, end) + 1):
                piece = text[max(start, ends[index] - len(parts[index])) : min(end, ends[index])]
                if index % 2 and piece == parts[index]:
                    sliced += [piece, ""]
                else:
                    sliced[-1] += piece
            return self._encode_at_once(sliced)

        return joined(part.ids for part in slices(text, encode))

    def _encode_at_once(self, parts: Sequence[str]) -> list[int]:
        if not any(map(self._controls.pattern.search, parts[::2])):
            ids = self._tokenizer.encode("".join(parts), add_special=False, parse_special=True)
            # A normalizer can still make a marker out of text, such as ＜/s＞ in full width.
            if self._has_at_most(len(parts) // 2, ids):
                return ids
        segments = (self._controls.ids[p] if i % 2 else p for i, p in enumerate(parts) if p)
        return self._tokenizer.encode_segments(segments, self._barred)

    def _has_at_most(self, markers: int, ids: list[int]) -> bool:
        if markers >= 2 and self._counted.isdisjoint(ids[1:-1]):  # One text, as the cache asks.
            return True
        return sum(map(self._counted.__contains__, ids)) <= markers

    def encode_in_pieces(self, parts: list[str], salt: str) -> "array[int] | None":
        """Encodes and caches each text with the markers beside it, which can alter its spaces."""
        cache = self.cache or IdCache(0)
        markers = ["", *parts[1::2], ""]
        ids = array("I")
        for index, text in enumerate(parts[::2]):
            before, after = markers[index], markers[index + 1]
            if text:
                key = (salt, before, text, after)
                if (known := cache.get(key)) is None:
                    if (fresh := self._encode_between(before, text, after)) is None:
                        return None
                    known = cache.put(key, fresh)
                ids += known
            if after:
                ids.append(self._controls.ids[after])
        return ids

    def _encode_between(self, before: str, text: str, after: str) -> list[int] | None:
        ids = self._encode_whole(
            [*(["", before] if before else []), text, *([after, ""] if after else [])]
        )
        for marker, end in ((before, 0), (after, -1)):
            if marker and (not ids or ids.pop(end) != self._controls.ids[marker]):
                return None
        return ids

    def _splitting_is_exact(self, markers: list[str]) -> bool:
        for first in _PROBE_TEXTS:
            parts = [first]
            for marker in markers:
                parts += [part for text in ("", *_PROBE_TEXTS) for part in (marker, text)]
            try:
                whole = array("I", self._encode_whole(parts))
                if self.encode_in_pieces(parts, "") != whole:
                    return False
            except InvalidRequestError:
                return False
        return True
