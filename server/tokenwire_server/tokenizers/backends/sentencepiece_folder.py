"""A SentencePiece model together with the config beside it, as transformers reads the two."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple, Self

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from tokenwire_server.checkpoint import read_json
from tokenwire_server.startup import StartupError
from tokenwire_server.tokenizers.backends.declared import Declared, read_declared
from tokenwire_server.tokenizers.backends.sentencepiece import SPACE, SentencePieceTokenizer
from tokenwire_server.tokenizers.base import Span, TokenizerSource, fingerprint_of
from tokenwire_server.tokenizers.config import named_tokens, read_tokenizer_config
from tokenwire_server.tokenizers.spellings import Spellings

_WORD = re.compile(r"\w")


class _Spacing(NamedTuple):
    """Which texts get the space that the model adds in front. The defaults are the model's."""

    at_start: bool = True
    after_token: bool = True
    before_space: bool = True

    @classmethod
    def of(cls, config: Mapping[str, Any], folder: Path) -> "_Spacing":
        # transformers' class for Llama has defaults of its own. Other models' folders name that
        # class too, but are not given it.
        is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer") and (
            read_json(folder / "config.json").get("model_type", "llama") == "llama"
        )
        if is_llama and config.get("add_prefix_space") is False:
            return cls(False, False, False)
        is_legacy = bool(config.get("legacy", not is_llama))
        return cls(after_token=is_legacy, before_space=is_legacy and not is_llama)


class SentencePieceFolder(SentencePieceTokenizer):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        config = read_tokenizer_config(path.parent)
        self._own_pieces: list[str] = self._model.id_to_piece(list(range(self.vocab_size)))
        self._declared = read_declared(config, path.parent, self._own_pieces)
        self._spellings = {token.token_id: text for text, token in self._declared.items()}
        self._spacing = _Spacing.of(config, path.parent)
        own_special = self.special_tokens
        self._add_tokens()
        self._make_models()
        self._set_wrapping(config)
        changes = {
            text: token
            for text, token in self._declared.items()
            if token != Declared(own_special.get(text, -1), special=True)
        }
        rules = [changes, self._spacing] if changes or self._spacing != _Spacing() else []
        self.fingerprint = fingerprint_of(
            self.fingerprint, self.prefix_ids, self.suffix_ids, *rules
        )

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        found = sorted(source.path.glob("*.model")) if source.path.is_dir() else [source.path]
        if not found:
            raise StartupError(f"{source.path} has no tokenizer.model or other .model file.")
        if len(found) > 1:
            raise StartupError(
                f"{source.path} has several .model files. Name one: --tokenizer '{found[0]}'."
            )
        return cls(found[0])

    def _add_tokens(self) -> None:
        def unless_renamed(tokens: Mapping[str, int]) -> dict[str, int]:
            return {text: i for text, i in tokens.items() if self.spelling(i) == text}

        ids = {text: token.token_id for text, token in self._declared.items()}
        self.special_tokens = unless_renamed(self.special_tokens) | {
            text: ids[text] for text in ids if self._declared[text].special
        }
        self._plain = Spellings({t: i for t, i in ids.items() if t not in self.special_tokens})
        self.vocab_size = max(self.vocab_size, max(ids.values(), default=0) + 1)

    def _make_models(self) -> None:
        """The library never gives a control piece for text, so special and renamed ones are."""
        proto: Any = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]
        proto.ParseFromString(self._model.serialized_model_proto())
        for token_id, text in self._spellings.items():
            if token_id < len(proto.pieces):
                piece = proto.pieces[token_id]
                is_text = piece.type in (piece.NORMAL, piece.USER_DEFINED)
                if is_text and (piece.piece != text or text in self.special_tokens):
                    piece.type = piece.CONTROL
        if self._spellings:
            self._model = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._unspaced: Any = self._model
        self._trims: bool = proto.normalizer_spec.remove_extra_whitespaces
        if proto.normalizer_spec.add_dummy_prefix and self._spacing != _Spacing():
            proto.normalizer_spec.add_dummy_prefix = False
            self._unspaced = SentencePieceProcessor(model_proto=proto.SerializeToString())
        self._drops_first_space &= self._spacing.at_start

    def _set_wrapping(self, config: Mapping[str, Any]) -> None:
        named = {name: self.special_tokens[text] for name, text in named_tokens(config).items()}
        self.bos_token_id = bos = named.get("bos_token", self.bos_token_id)
        self.eos_token_id = eos = named.get("eos_token", self.eos_token_id)
        # A BOS that only the config has is added only on its word.
        adds_bos = config.get("add_bos_token")
        adds_bos = bool(self.prefix_ids) if adds_bos is None else adds_bos
        self.prefix_ids = (bos,) if adds_bos and bos is not None else ()
        self.suffix_ids = (eos,) if config.get("add_eos_token") and eos is not None else ()

    @cached_property
    def added_tokens(self) -> dict[str, int]:  # type: ignore[override]
        own = {text: i for text, i in self._bracketed_pieces() if i not in self._spellings}
        return own | dict(self._plain.ids)

    def encode_text(self, text: str) -> list[int]:
        return self.encode_segments([text], frozenset())

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        ids: list[int] = []
        for index, (part, _) in enumerate(self._parts(segments, barred)):
            if isinstance(part, int):
                ids.append(part)
            else:
                ids += self._spelled_out(self._model_for(part, index).encode(part), barred)
        return ids

    def text_spans(self, text: str) -> list[Span]:
        return self.spans(text, add_special=False, parse_special=False)

    def spans(self, text: str, *, add_special: bool, parse_special: bool) -> list[Span]:
        spans: list[Span] = [(0, 0)] * len(self.prefix_ids) * add_special
        segments = self.split_special(text) if parse_special else [text]
        for index, (part, start) in enumerate(self._parts(segments, frozenset())):
            if isinstance(part, int):
                spans.append((start, start + len(self.spelling(part))))
            else:
                inner = self._spans_by(self._model_for(part, index), part)
                spans += [(start + a, start + b) for a, b in inner]
        return spans + [(len(text), len(text))] * len(self.suffix_ids) * add_special

    def split_special(self, text: str) -> list[str | int]:
        return list(self._cut(text, self._special_spellings, frozenset()))

    def piece(self, token_id: int) -> bytes | None:
        if (
            token_id < len(self._own_pieces)
            and self.spelling(token_id) == self._own_pieces[token_id]
        ):
            return super().piece(token_id)
        return self.spelling(token_id).encode() or None

    def spelling(self, token_id: int) -> str:
        is_own = token_id < len(self._own_pieces)
        return self._spellings.get(token_id, self._own_pieces[token_id] if is_own else "")

    def _model_for(self, text: str, index: int) -> Any:
        """`index` is the text's place among the parts."""
        if text.startswith((" ", SPACE)):
            # A model that trims would lose this space, so there its own stands in for it.
            is_spaced = self._spacing.before_space or self._trims
        else:
            is_spaced = self._spacing.after_token if index else self._spacing.at_start
        return self._model if is_spaced else self._unspaced

    def _parts(
        self, segments: Iterable[str | int], barred: frozenset[int]
    ) -> Iterator[tuple[str | int, int]]:
        """Every token and the texts between them, each with where it starts."""
        parts: list[str | int] = []
        for is_text, group in groupby(segments, lambda segment: isinstance(segment, str)):
            run = list(group)
            parts += self._cut("".join(map(str, run)), self._plain, barred) if is_text else run
        end = 0
        for index, part in enumerate(parts):
            start, end = end, end + len(part if isinstance(part, str) else self.spelling(part))
            if isinstance(part, str):
                if index and self._flags(parts[index - 1]).rstrip:
                    start = end - len(part := part.lstrip())
                if index + 1 < len(parts) and self._flags(parts[index + 1]).lstrip:
                    part = part.rstrip()
            if part != "":
                yield part, start

    def _cut(self, text: str, tokens: Spellings, barred: frozenset[int]) -> Iterator[str | int]:
        position = 0
        for found in tokens.pattern.finditer(text):
            token_id, (start, end) = tokens.ids[found[0]], found.span()
            is_in_word = self._flags(token_id).single_word and _WORD.search(
                text[start - 1 : start] + text[end : end + 1]
            )
            if token_id not in barred and not is_in_word:
                if start > position:
                    yield text[position:start]
                yield token_id
                position = end
        if position < len(text):
            yield text[position:]

    def _flags(self, token: str | int) -> Declared:
        spelling = self._spellings.get(token, "") if isinstance(token, int) else ""
        return self._declared.get(spelling) or Declared(-1)
