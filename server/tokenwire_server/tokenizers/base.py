"""The contract of a tokenizer backend."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar, NamedTuple, Self

from tokenwire.errors import UnsupportedError
from tokenwire_server.tokenizers.decoding import Decoder, PieceDecoder, PieceTable
from tokenwire_server.tokenizers.spellings import Spellings
from tokenwire_server.tokenizers.traits import Traits

Span = tuple[int, int]
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class TokenizerSource:
    """What a backend loads from."""

    path: Path
    """The file or folder that --tokenizer names, else the model's folder."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The values of --tokenizer-option."""
    model_vocab_size: int | None = None
    """The size of the model's embedding table, if its config states one."""


class PairFrame(NamedTuple):
    """The special tokens around the two texts of a pair."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_from: int | None
    """How many of `between` still have the first text's token type. None if all tokens do."""


class Tokenizer(ABC):
    """A tokenizer. It is called from several threads at once, and must not change after loading.

    A backend sets `vocab_size` and `fingerprint` and writes `load`, `encode_text` and `piece`.
    Everything else has a default that is built on those.
    """

    option_names: ClassVar[frozenset[str]] = frozenset()
    """The keys of --tokenizer-option that `load` reads. Any other stops start-up."""
    traits: Traits = Traits()

    vocab_size: int
    """One more than the highest id."""
    fingerprint: str
    """Differs whenever the ids for some text would. See `fingerprint_of`."""
    special_tokens: Mapping[str, int] = MappingProxyType({})
    """The control tokens, by spelling."""
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    prefix_ids: Sequence[int] = ()
    """What `add_special_tokens` puts before a text."""
    suffix_ids: Sequence[int] = ()
    """What `add_special_tokens` puts after a text."""
    parses_special_tokens: bool = True
    """The default of `parse_special_tokens`."""
    supports_offsets: bool = True
    """The default `text_spans` needs pieces that join to the exact text."""

    added_tokens: Mapping[str, int] = MappingProxyType({})
    """Tokens that are matched whole but are not special, such as <think>, by spelling."""
    unknown_token_id: int | None = None

    @classmethod
    @abstractmethod
    def load(cls, source: TokenizerSource) -> Self:
        """Loads the tokenizer, or raises StartupError."""

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Encodes ordinary text: adds no special token, and reads none."""

    @abstractmethod
    def piece(self, token_id: int) -> bytes | None:
        """The bytes that a token adds in the middle of a text; a special token's spelling.

        Called only with ids below `vocab_size`. None marks a gap in the vocabulary.
        """

    def opening_piece(self, token_id: int) -> bytes | None:
        """The same at the start of a text, where some vocabularies drop a space."""
        return self.piece(token_id)

    def spelling(self, token_id: int) -> str:
        """The token as the vocabulary writes it."""
        return self.pieces[token_id].decode(errors="backslashreplace")

    def text_spans(self, text: str) -> list[Span]:
        """Where each token of `encode_text(text)` lies in the text, in code points."""
        ids = self.encode_text(text)
        pieces = [self.pieces[token_id] for token_id in ids]
        if ids:
            pieces[0] = self.opening_piece(ids[0]) or b""
        if b"".join(pieces) != text.encode():
            raise UnsupportedError("this tokenizer has no offsets for a text that it alters")
        spans, position = [], 0
        for piece in pieces:
            start = position - (piece != piece.lstrip(_CONTINUATION_BYTES))
            position += len(piece.translate(None, _CONTINUATION_BYTES))
            spans.append((start, position))
        return spans

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        ids = (
            self.encode_segments(self.split_special(text), frozenset())
            if parse_special
            else self.encode_text(text)
        )
        return [*self.prefix_ids, *ids, *self.suffix_ids] if add_special else ids

    def spans(self, text: str, *, add_special: bool, parse_special: bool) -> list[Span]:
        """Where each token of `encode` lies in the text, in code points."""
        spans: list[Span] = []
        position = 0
        for segment in self.split_special(text) if parse_special else [text]:
            if isinstance(segment, str):
                spans += [(position + a, position + b) for a, b in self.text_spans(segment)]
                position += len(segment)
            else:
                start, position = position, position + len(self.pieces[segment].decode())
                spans.append((start, position))
        if not add_special:
            return spans
        return [(0, 0)] * len(self.prefix_ids) + spans + [(position,) * 2] * len(self.suffix_ids)

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        """Encodes texts and the tokens between them.

        No text yields a special token, nor one of the `added_tokens` in `barred`.
        """
        ids: list[int] = []
        for segment in segments:
            ids += self.encode_text(segment) if isinstance(segment, str) else [segment]
        return ids

    def pair_frame(self) -> PairFrame | None:
        """None if the tokenizer does not say how a query and a document are joined."""
        return None

    def decoder(self, *, skip_special: bool, context: Sequence[int] = ()) -> Decoder:
        """Starts decoding a sequence that follows the ids in `context`."""
        skipped = self.special_ids if skip_special else frozenset()
        return PieceDecoder(self.pieces, self.opening_piece, skipped, context)

    def has(self, token_id: int) -> bool:
        return 0 <= token_id < self.vocab_size and (
            bool(self.pieces[token_id]) or self.piece(token_id) is not None
        )

    def token_id(self, spelling: str) -> int | None:
        """The id of a special or added token."""
        return self.special_tokens.get(spelling, self.added_tokens.get(spelling))

    @cached_property
    def pieces(self) -> Mapping[int, bytes]:
        """`piece` for any id, remembered, and empty where there is none."""
        return PieceTable(self.piece, self.vocab_size)

    @cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special` puts before and after a text."""
        sample = "a" if self.traits.encodes_text else "0"
        bare, wrapped = (
            self.encode(sample, add_special=wraps, parse_special=True) for wraps in (False, True)
        )
        start = wrapped.index(bare[0])
        return wrapped[:start], wrapped[start + len(bare) :]

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(self.special_tokens.values())

    @cached_property
    def _special_spellings(self) -> Spellings:
        return Spellings(self.special_tokens)

    def split_special(self, text: str) -> list[str | int]:
        """The special tokens that a text spells, and the texts between them."""
        return self._special_spellings.split(text)


def fingerprint_of(*definition: object) -> str:
    """Hashes everything that decides a tokenizer's ids: bytes, and values with a stable `str`."""
    digest = hashlib.sha256()
    for part in definition:
        data = part if isinstance(part, bytes) else str(part).encode()
        digest.update(len(data).to_bytes(8) + data)
    return digest.hexdigest()[:32]
