"""Whichever tokenizer vLLM itself would load, with its ids and its faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.backends.huggingface import HuggingFaceTokenizer, byte_level_piece
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.decoding import Decoder, decode
from tokenwire_server.tokenizers.traits import ChatRendering, Traits


@dataclass(frozen=True)
class VllmSource(TokenizerSource):
    model_config: Any = None


def vllm_tokenizer(model_config: Any) -> Any:
    from vllm.tokenizers import cached_tokenizer_from_config

    return cached_tokenizer_from_config(model_config)


class VllmTokenizer(Tokenizer):
    """A tokenizer with code of its own, known only through its methods.

    Where vLLM's tokenizer is a thin wrapper, `load` returns our backend around the very pipeline
    that vLLM built, which gives the same ids and can do more.
    """

    traits = Traits(rendering=ChatRendering.VLLM, vllm_mode="auto", loads_through_vllm=True)
    supports_offsets = False

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        vocabulary = inner.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        self.fingerprint = fingerprint_of(type(inner).__name__, sorted(vocabulary.items()))
        self.special_tokens = dict(
            zip(inner.all_special_tokens, inner.all_special_ids, strict=True)
        )
        self.added_tokens = {
            text: i for text, i in inner.get_added_vocab().items() if i not in self.special_ids
        }
        self.bos_token_id, self.eos_token_id = inner.bos_token_id, inner.eos_token_id
        self.unknown_token_id = getattr(inner, "unk_token_id", None)
        self._is_byte_level = "Ġ" in vocabulary

    @classmethod
    def load(cls, source: TokenizerSource) -> Tokenizer:  # type: ignore[override]
        assert isinstance(source, VllmSource)
        try:
            inner = vllm_tokenizer(source.model_config)
        except Exception as error:
            raise StartupError(f"vLLM cannot load the tokenizer: {one_line(error)}") from None
        if hasattr(inner, "mistral"):
            from tokenwire_server.tokenizers.backends.mistral import MistralTokenizer

            return MistralTokenizer.wrap(inner.mistral, Path(inner.tokenizer.file_path))
        if hasattr(inner, "backend_tokenizer"):
            core = inner.backend_tokenizer
            return HuggingFaceTokenizer(
                type(core).from_str(core.to_str()), inner.special_tokens_map
            )
        return cls(inner)

    def encode_text(self, text: str) -> list[int]:
        return self.encode(text, add_special=False, parse_special=False)

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        if not parse_special and any(isinstance(part, int) for part in self.split_special(text)):
            raise UnsupportedError(
                "this tokenizer always reads control-token spellings", field="parse_special_tokens"
            )
        return list(self._inner.encode(text, add_special_tokens=add_special))

    def piece(self, token_id: int) -> bytes:
        if self._is_byte_level and token_id not in self.special_ids:
            return byte_level_piece(self.spelling(token_id))
        return str(self._inner.decode([token_id], skip_special_tokens=False)).encode()

    def spelling(self, token_id: int) -> str:
        return str(self._inner.convert_ids_to_tokens([token_id])[0])

    def decoder(self, *, skip_special: bool, context: Sequence[int] = ()) -> Decoder:
        if self._is_byte_level:
            return super().decoder(skip_special=skip_special, context=context)
        return _WindowDecoder(self, skip_special, context)

    def decode(self, token_ids: list[int], skip_special: bool) -> str:
        return str(self._inner.decode(token_ids, skip_special_tokens=skip_special))


class _WindowDecoder:
    """Decodes the newest tokens with and without those before them, and gives the difference."""

    _MAX_WAITING = 16

    def __init__(
        self, tokenizer: VllmTokenizer, skip_special: bool, context: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._given: list[int] = []
        self._waiting: list[int] = []
        decode(self, context[-8:])

    def push(self, token_id: int) -> str:
        if not self._tokenizer.has(token_id):
            return ""
        self._waiting.append(token_id)
        text = self._waiting_text()
        if text[-1:] in ("", "\ufffd") and len(self._waiting) < self._MAX_WAITING:
            return ""
        self._given, self._waiting = self._waiting, []
        return text

    def flush(self) -> str:
        text, self._waiting = self._waiting_text(), []
        return text

    def _waiting_text(self) -> str:
        before = self._tokenizer.decode(self._given, self._skip_special)
        return self._tokenizer.decode(self._given + self._waiting, self._skip_special)[
            len(before) :
        ]
