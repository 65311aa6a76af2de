"""Mistral's own tokenizers, tekken and SentencePiece, as mistral-common reads them."""

from pathlib import Path
from typing import Any

from mistral_common.protocol.instruct.validator import ValidationMode
from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer as Reference

from tokenwire_server.checkpoint import mistral_tokenizer_file, read_json
from tokenwire_server.checkpoint.views import plain_utf8
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.backends.sentencepiece import SentencePieceTokenizer
from tokenwire_server.tokenizers.backends.tiktoken import splitter_failures
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.traits import ChatRendering, Traits


class MistralTokenizer(Tokenizer):
    """Adds what both kinds share: the library's object, which encodes whole chats."""

    traits = Traits(
        uses_tokenizer_config=False, rendering=ChatRendering.MISTRAL_COMMON, vllm_mode="mistral"
    )
    parses_special_tokens = False
    reference: Any

    @classmethod
    def load(cls, source: TokenizerSource) -> "MistralTokenizer":
        path = _find_file(source.path)
        try:
            # Which role may come last is for the renderer to say, with the request's options.
            reference: Any = Reference.from_file(plain_utf8(path), ValidationMode.agnostic)
        except Exception as error:
            if path.suffix == ".json":
                read_json(path)  # Names the line, if the fault is in the JSON itself.
            raise StartupError(f"mistral-common cannot read {path}: {one_line(error)}") from None
        return cls.wrap(reference, path)

    @staticmethod
    def wrap(reference: Any, path: Path) -> "MistralTokenizer":
        tokenizer = _Tekken(reference, path) if path.suffix == ".json" else _SentencePiece(path)
        tokenizer.reference = reference
        return tokenizer

    @property
    def version(self) -> int:
        return int(self.reference.instruct_tokenizer.tokenizer.version.value.removeprefix("v"))

    @property
    def image_encoder(self) -> Any:
        """None unless the file says how images become tokens."""
        return self.reference.instruct_tokenizer.image_encoder

    @property
    def is_tekken(self) -> bool:
        return isinstance(self, _Tekken)


class _SentencePiece(SentencePieceTokenizer, MistralTokenizer):
    pass


class _Tekken(MistralTokenizer):
    def __init__(self, reference: Any, path: Path) -> None:
        self._tekken = tekken = reference.instruct_tokenizer.tokenizer
        self.vocab_size = tekken.n_words
        self.special_tokens = {tekken.id_to_piece(i): i for i in range(tekken.num_special_tokens)}
        self.bos_token_id, self.eos_token_id = tekken.bos_id, tekken.eos_id
        self.prefix_ids = (tekken.bos_id,)
        pattern = read_json(path)["config"]["pattern"]
        self.fingerprint = fingerprint_of(pattern, list(map(self.piece, range(self.vocab_size))))

    def encode_text(self, text: str) -> list[int]:
        with splitter_failures():
            return self._tekken.encode(text, bos=False, eos=False)  # type: ignore[no-any-return]

    def piece(self, token_id: int) -> bytes:
        return self._tekken.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP)  # type: ignore[no-any-return]


def _find_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    names = [entry.name for entry in path.iterdir() if entry.is_file()]
    name = mistral_tokenizer_file(names) or "tokenizer.model"  # The oldest name has no version.
    if name not in names:
        other = "huggingface" if "tokenizer.json" in names else None
        advice = f"Use --tokenizer-backend {other}." if other else "Download it again."
        raise StartupError(f"{path} has no tekken.json or tokenizer.model.v*. {advice}")
    return path / name
