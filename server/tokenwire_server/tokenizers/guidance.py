"""A tokenizer's vocabulary as llguidance needs it, to check grammars and to mask tokens."""

from collections.abc import Collection
from functools import cache

import llguidance

from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.controls import is_never_text
from tokenwire_server.tokenizers.mid_text import ids_in_mid_text


class _Vocabulary:
    def __init__(self, tokenizer: Tokenizer, size: int, eos_token_id: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = eos_token_id
        self.bos_token_id = None
        known = (tokenizer.piece(token_id) for token_id in range(tokenizer.vocab_size))
        self.tokens = [piece or b"" for piece in known] + [b""] * (size - tokenizer.vocab_size)
        tags = {i for text, i in tokenizer.added_tokens.items() if is_never_text(tokenizer, text)}
        self.special_token_ids = sorted(tokenizer.special_ids | tags)
        self._by_piece = {piece: token_id for token_id, piece in enumerate(self.tokens)}

    def __call__(self, data: bytes) -> list[int]:
        """Tokenizes text that a grammar forces, which lies in the middle of a text."""
        tokenizer = self._tokenizer
        if (ids := ids_in_mid_text(data, tokenizer.encode_text, tokenizer.pieces)) is not None:
            return ids
        singles = (data[index : index + 1] for index in range(len(data)))
        return [self._by_piece[byte] for byte in singles if byte in self._by_piece]


@cache
def guidance_tokenizer(
    tokenizer: Tokenizer, size: int, eos_token_ids: Collection[int]
) -> llguidance.LLTokenizer:
    """Takes about a second for a large vocabulary, so call it off the event loop."""
    ends = sorted(eos_token_ids, key=lambda token_id: token_id != tokenizer.eos_token_id)
    vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer, size, ends[0]))
    return llguidance.LLTokenizer(vocabulary, eos_token=ends)
