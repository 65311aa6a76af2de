"""Each byte of UTF-8 is the token with that id."""

from typing import Self

from tokenwire_server.tokenizers import config
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.traits import Traits


class ByteTokenizer(Tokenizer):
    option_names = config.SPECIAL_TOKEN_OPTIONS
    traits = Traits(reads_files=False, uses_tokenizer_config=False)

    def __init__(self, special_tokens: dict[str, int]) -> None:
        self.special_tokens = special_tokens
        self._by_id = {byte: bytes([byte]) for byte in range(256)}
        self._by_id |= {token_id: text.encode() for text, token_id in special_tokens.items()}
        self.vocab_size = max(self._by_id) + 1

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        tokenizer = cls(config.special_tokens_option(source.options, first_id=256))
        config.apply_bos_and_eos(tokenizer, source.options)
        tokenizer.fingerprint = fingerprint_of(
            "byte", tokenizer.special_tokens, tokenizer.prefix_ids
        )
        return tokenizer

    def encode_text(self, text: str) -> list[int]:
        return list(text.encode())

    def piece(self, token_id: int) -> bytes | None:
        return self._by_id.get(token_id)
