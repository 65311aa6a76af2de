"""`fastokens` in place of `tokenizers`, for the files on which it gives the same ids."""

import logging
from collections.abc import Mapping
from typing import Any

import fastokens

from tokenwire_server.tokenizers.spellings import Spellings

log = logging.getLogger(__name__)

_PROBES = (
    "",
    " iPhone's pH  is 12345, I'LL say: x =   10\t\r\n\n  def f(): return {'a': [1.5]}  ",
    "naïve cafe\u0301 ﬁ Ⅻ ² 北京abc Привет مرحبا 👩‍👩‍👧 🦩\u00a0\u200b\0",
)


class FastEncoder:
    def __init__(self, definition: str, added: Mapping[int, Any]) -> None:
        self._core = fastokens.Tokenizer.from_json_str(definition)
        # Finding the added tokens ourselves saves a third of the time. It is exact unless the
        # reference looks for them in two passes, as it does if only some are normalized.
        in_one_pass = len({token.normalized for token in added.values()}) < 2
        self._added = Spellings({t.content: i for i, t in added.items()}) if in_one_pass else None

    @classmethod
    def matching(cls, reference: Any, definition: str) -> "FastEncoder | None":
        """None unless it supports the file and agrees with the reference on every probe."""
        added = list(reference.get_added_tokens_decoder().values())
        # Such tokens change the text beside them, in more ways than a few probes can check.
        if any(
            token.lstrip
            or token.rstrip
            or token.single_word
            or (token.normalized and reference.normalizer)
            for token in added
        ):
            return None
        try:
            encoder = cls(definition, reference.get_added_tokens_decoder())
        except ValueError:
            return None
        markers = "".join(
            f"{token.content}a {token.content} \n" for token in added[:200] + added[-200:]
        )
        for text in (*_PROBES, markers):
            for add_special in (False, True):
                expected = reference.encode(text, add_special_tokens=add_special).ids
                if encoder.encode(text, add_special) != expected:
                    log.info("fastokens gives other ids for this tokenizer, so it is not used")
                    return None
        return encoder

    def encode(self, text: str, add_special: bool) -> list[int] | None:
        """None where it gives up, as its regex engine does on a million spaces."""
        try:
            if add_special or not self._added:
                return self._core.encode(text, add_special).ids  # type: ignore[no-any-return]
            ids: list[int] = []
            for part in self._added.split(text):
                ids += self._core.encode_ordinary(part).ids if isinstance(part, str) else [part]
            return ids
        except ValueError:
            return None
