"""Text is the ids themselves, written as integers with spaces between them."""

import re
from typing import Self

from tokenwire.errors import InvalidRequestError
from tokenwire_server.tokenizers.base import Span, Tokenizer, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.config import integer_option
from tokenwire_server.tokenizers.traits import Traits


class NullTokenizer(Tokenizer):
    option_names = frozenset({"vocab_size"})
    traits = Traits(reads_files=False, encodes_text=False)

    def __init__(self, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.fingerprint = fingerprint_of("null", vocab_size)

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        size = integer_option(source.options, "vocab_size", source.model_vocab_size)
        return cls(size or (1 << 31) - 1)

    def encode_text(self, text: str) -> list[int]:
        words = text.split()
        for index, word in enumerate(words):
            if not (word.isascii() and word.isdigit() and len(word) < 11):
                raise InvalidRequestError(f"word {index} is {word[:20]!r}, not a token id")
            if int(word) >= self.vocab_size:
                raise InvalidRequestError(
                    f"word {index} is {word}, and the highest id is {self.vocab_size - 1}"
                )
        return list(map(int, words))

    def text_spans(self, text: str) -> list[Span]:
        return [word.span() for word in re.finditer(r"\S+", text)]

    def piece(self, token_id: int) -> bytes:
        return b" %d" % token_id

    def opening_piece(self, token_id: int) -> bytes:
        return b"%d" % token_id

    def spelling(self, token_id: int) -> str:
        return str(token_id)
