"""A SentencePiece model by itself. Its subclasses find the file, and add what lies beside it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from tokenwire_server.checkpoint.files import read_bytes
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.base import Span, Tokenizer, fingerprint_of

SPACE = "▁"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        definition = read_bytes(path)
        try:
            model: Any = SentencePieceProcessor(model_proto=definition)
            self.vocab_size = model.vocab_size()
            self.unknown_token_id = model.unk_id()
            self._drops_first_space = model.id_to_piece(model.encode("a")[0]).startswith(SPACE)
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

    @cached_property
    def added_tokens(self) -> dict[str, int]:  # type: ignore[override]
        return dict(self._bracketed_pieces())

    def _bracketed_pieces(self) -> Iterator[tuple[str, int]]:
        """User-defined symbols in brackets, such as Gemma's <start_of_turn>."""
        pieces = enumerate(self._model.id_to_piece(list(range(self._model.vocab_size()))))
        return (
            (piece, token_id)
            for token_id, piece in pieces
            if piece[0] + piece[-1] in ("<>", "[]")
            and any(map(str.isalpha, piece))
            and token_id not in self.special_ids
            and not self._model.is_byte(token_id)
        )

    def encode_text(self, text: str) -> list[int]:
        return self._model.encode(text)  # type: ignore[no-any-return]

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        ids: list[int] = []
        for segment in segments:
            if isinstance(segment, int):
                ids.append(segment)
            else:
                ids += self._spelled_out(self.encode_text(segment), barred)
        return ids

    def _spelled_out(self, ids: list[int], barred: frozenset[int]) -> list[int]:
        """Writes each barred piece as its characters."""
        if barred.isdisjoint(ids):
            return ids
        result: list[int] = []
        for token_id in ids:
            if token_id in barred and token_id not in self.special_ids:
                result += self._model.piece_to_id(list(self.spelling(token_id)))
            else:
                result.append(token_id)
        return result

    def text_spans(self, text: str) -> list[Span]:
        return self._spans_by(self._model, text)

    @staticmethod
    def _spans_by(model: Any, text: str) -> list[Span]:
        mapping = model.encode_as_offset_mapping(text)
        # The library gives a character to the last of its byte tokens alone.
        return [
            (start, max(end, min(start + model.is_byte(token_id), len(text))))
            for token_id, (start, end) in zip(mapping["ids"], mapping["offsets"], strict=True)
        ]

    def piece(self, token_id: int) -> bytes | None:
        spelling = self.spelling(token_id)
        if self._model.is_byte(token_id):
            return bytes.fromhex(spelling[3:5])
        return (spelling if token_id in self.special_ids else spelling.replace(SPACE, " ")).encode()

    def opening_piece(self, token_id: int) -> bytes | None:
        piece = self.piece(token_id)
        drops = self._drops_first_space and self.spelling(token_id).startswith(SPACE)
        return piece.removeprefix(b" ") if piece and drops else piece

    def spelling(self, token_id: int) -> str:
        return self._model.id_to_piece(token_id)  # type: ignore[no-any-return]
