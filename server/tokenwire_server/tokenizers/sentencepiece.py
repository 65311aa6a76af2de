"""A bare SentencePiece model."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from sentencepiece import SentencePieceProcessor

from tokenwire_server.checkpoint.files import read_bytes
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Span, Tokenizer, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.config import read_tokenizer_config

_SPACE = "▁"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        definition = read_bytes(path)
        try:
            model: Any = SentencePieceProcessor(model_proto=definition)
            self.vocab_size = model.vocab_size()
            self.unknown_token_id = model.unk_id()
            self._drops_first_space = model.id_to_piece(model.encode("a")[0]).startswith(_SPACE)
        except (RuntimeError, ValueError, IndexError):
            raise StartupError(
                f"{path} is not a SentencePiece model. If it is a list of ranks, as Llama 3's is, "
                "use --tokenizer-backend tiktoken."
            ) from None
        self._model = model
        self.fingerprint = fingerprint_of(definition)
        self.special_tokens = {
            model.id_to_piece(token_id): token_id
            for token_id in range(self.vocab_size)
            if model.is_control(token_id) or model.is_unknown(token_id)
        }
        self.bos_token_id = model.bos_id() if model.bos_id() >= 0 else None
        self.eos_token_id = model.eos_id() if model.eos_id() >= 0 else None
        self.prefix_ids = () if self.bos_token_id is None else (self.bos_token_id,)

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        found = sorted(source.path.glob("*.model")) if source.path.is_dir() else [source.path]
        if not found:
            raise StartupError(f"{source.path} has no tokenizer.model or other .model file.")
        if len(found) > 1:
            raise StartupError(
                f"{source.path} has several .model files. Name one: --tokenizer '{found[0]}'."
            )
        tokenizer = cls(found[0])
        config = read_tokenizer_config(found[0].parent)
        if config.get("add_bos_token") is False:
            tokenizer.prefix_ids = ()
        if config.get("add_eos_token") and tokenizer.eos_token_id is not None:
            tokenizer.suffix_ids = (tokenizer.eos_token_id,)
        tokenizer.fingerprint = fingerprint_of(
            tokenizer.fingerprint, tokenizer.prefix_ids, tokenizer.suffix_ids
        )
        return tokenizer

    @cached_property
    def added_tokens(self) -> dict[str, int]:  # type: ignore[override]
        """User-defined symbols in brackets, such as Gemma's <start_of_turn>."""
        pieces = enumerate(self._model.id_to_piece(list(range(self.vocab_size))))
        return {
            piece: token_id
            for token_id, piece in pieces
            if piece[0] + piece[-1] in ("<>", "[]")
            and any(map(str.isalpha, piece))
            and token_id not in self.special_ids
            and not self._model.is_byte(token_id)
        }

    def encode_text(self, text: str) -> list[int]:
        return self._model.encode(text)  # type: ignore[no-any-return]

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        ids: list[int] = []
        for segment in segments:
            if isinstance(segment, int):
                ids.append(segment)
                continue
            for token_id in self.encode_text(segment):
                if token_id in barred and token_id not in self.special_ids:
                    ids += self._model.piece_to_id(list(self.spelling(token_id)))
                else:
                    ids.append(token_id)
        return ids

    def text_spans(self, text: str) -> list[Span]:
        mapping = self._model.encode_as_offset_mapping(text)
        # The library gives a character to the last of its byte tokens alone.
        return [
            (start, max(end, min(start + self._model.is_byte(token_id), len(text))))
            for token_id, (start, end) in zip(mapping["ids"], mapping["offsets"], strict=True)
        ]

    def piece(self, token_id: int) -> bytes:
        spelling = self.spelling(token_id)
        if self._model.is_byte(token_id):
            return bytes.fromhex(spelling[3:5])
        return (
            spelling if token_id in self.special_ids else spelling.replace(_SPACE, " ")
        ).encode()

    def opening_piece(self, token_id: int) -> bytes:
        drop = self._drops_first_space and self.spelling(token_id).startswith(_SPACE)
        return self.piece(token_id)[drop:]

    def spelling(self, token_id: int) -> str:
        return self._model.id_to_piece(token_id)  # type: ignore[no-any-return]
