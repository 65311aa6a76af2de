"""tokenizer.json, exactly as the file defines it."""

import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import tokenizers
from tokenizers.decoders import DecodeStream

from tokenwire_server.checkpoint import read_text
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers.backends.fast import FastEncoder
from tokenwire_server.tokenizers.backends.wordpiece import bert_tokenizer
from tokenwire_server.tokenizers.base import (
    PairFrame,
    Span,
    Tokenizer,
    TokenizerSource,
    fingerprint_of,
)
from tokenwire_server.tokenizers.config import (
    declared_tokens,
    named_tokens,
    read_tokenizer_config,
    special_spellings,
)
from tokenwire_server.tokenizers.decoding import Decoder, decode
from tokenwire_server.tokenizers.traits import Traits

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
_BYTE_TOKEN = re.compile(r"<0x([89A-F][0-9A-F])>")
# Decoders under which a token's text depends only on whether it comes first.
_TOKENWISE_DECODERS = {"Metaspace", "WordPiece", "Replace", "ByteFallback", "Fuse", "Strip"}


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes visible Latin-1 bytes as themselves and the rest from U+0100 on."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(0x100 + i): b for i, b in enumerate(hidden)}


_BYTE_OF = _byte_level_alphabet()


def byte_level_piece(token: str) -> bytes:
    return (
        bytes(map(_BYTE_OF.__getitem__, token)) if _BYTE_OF.keys() >= set(token) else token.encode()
    )


class HuggingFaceTokenizer(Tokenizer):
    traits = Traits(vllm_mode="hf")

    def __init__(self, core: Any, config: Mapping[str, Any]) -> None:
        core.no_truncation()
        core.no_padding()
        self._core = core
        self._added = core.get_added_tokens_decoder()
        self.special_tokens = {t.content: i for i, t in self._added.items() if t.special}
        self.added_tokens = {t.content: i for i, t in self._added.items() if not t.special}
        self.vocab_size = max(core.get_vocab().values()) + 1
        named = {name: core.token_to_id(text) for name, text in named_tokens(config).items()}
        self.bos_token_id, self.eos_token_id = named.get("bos_token"), named.get("eos_token")
        self.unknown_token_id = self._find_unknown_token()
        self._decoders = set(
            _decoder_types(core.decoder and json.loads(core.decoder.__getstate__()))
        )
        self._variants: dict[frozenset[int], _Unmarked] = {}
        definition = core.to_str()
        self.fingerprint = fingerprint_of(definition)
        self.fast_encoder = FastEncoder.matching(core, definition)

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        path = source.path / "tokenizer.json" if source.path.is_dir() else source.path
        if not path.is_file() and (source.path / "vocab.txt").is_file():
            path = source.path / "vocab.txt"
        if not path.is_file():
            raise StartupError(
                f"{source.path} has no tokenizer.json. If only vLLM can read its tokenizer, "
                "use --use-vllm-tokenizer."
            )
        text, config = read_text(path), read_tokenizer_config(path.parent)
        try:
            if path.name == "vocab.txt":
                core = bert_tokenizer(text, config, path.parent)
            else:
                core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:
            raise StartupError(f"{path} is not a valid tokenizer: {one_line(error)}") from None
        _add_declared_tokens(core, config, path.parent)
        return cls(core, config)

    def encode_text(self, text: str) -> list[int]:
        return self.encode(text, add_special=False, parse_special=False)

    def encode(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        if parse_special:
            ids = self.fast_encoder.encode(text, add_special) if self.fast_encoder else None
            return _encode(self._core, text, add_special).ids if ids is None else ids
        return self._unmarked(self.special_ids).encode(text, add_special)[0]

    def spans(self, text: str, *, add_special: bool, parse_special: bool) -> list[Span]:
        if parse_special:
            spans = _encode(self._core, text, add_special, offsets=True).offsets
        else:
            spans = self._unmarked(self.special_ids).encode(text, add_special, offsets=True)[1]
        # The library puts every added special token at 0, even one that follows the text.
        for index in reversed(range(len(spans))):
            if spans[index] != (0, 0) or not any(end for _, end in spans[:index]):
                break
            spans[index] = (len(text), len(text))
        return spans  # type: ignore[no-any-return]

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        unmarked = self._unmarked(self.special_ids | barred)
        text = "".join(s if isinstance(s, str) else unmarked.aliases[s] for s in segments)
        return unmarked.encode(text, add_special=False)[0]

    def pair_frame(self) -> PairFrame | None:
        sample = self._core.encode("a", "b")
        first, second = (
            [n for n, sequence in enumerate(sample.sequence_ids) if sequence == i] for i in (0, 1)
        )
        ids, types, gap = sample.ids, sample.type_ids, first[-1] + 1
        if not (between := ids[gap : second[0]]):
            return None
        typed_from = types.index(1) - gap if 1 in types else None
        return PairFrame(ids[: first[0]], between, ids[second[-1] + 1 :], typed_from)

    def piece(self, token_id: int) -> bytes | None:
        return self._piece(token_id, after=["a"])

    def opening_piece(self, token_id: int) -> bytes | None:
        return self._piece(token_id, after=[])

    def spelling(self, token_id: int) -> str:
        return self._core.id_to_token(token_id) or ""

    def decoder(self, *, skip_special: bool, context: Sequence[int] = ()) -> Decoder:
        if self._decoders == {"ByteLevel"} or self._decoders <= _TOKENWISE_DECODERS:
            return super().decoder(skip_special=skip_special, context=context)
        return _LibraryDecoder(self._core, skip_special, context)

    def _piece(self, token_id: int, after: list[str]) -> bytes | None:
        token: str | None = self._core.id_to_token(token_id)
        if token is None:
            return None
        if "ByteLevel" in self._decoders:
            return token.encode() if token_id in self._added else byte_level_piece(token)
        if "ByteFallback" in self._decoders and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        join = self._core.decoder.decode if self._core.decoder else " ".join
        text: str = join([*after, token])
        return text[len(after) :].encode()

    def _find_unknown_token(self) -> int | None:
        """What the model itself gives for a character that no vocabulary has."""
        ids = {token.id for token in self._core.model.tokenize("\U000e01ef")}
        return min(ids & set(self.special_tokens.values()), default=None)

    def _unmarked(self, barred: frozenset[int]) -> "_Unmarked":
        if barred not in self._variants:
            self._variants[barred] = _Unmarked(self._core, barred, self.unknown_token_id)
        return self._variants[barred]


def _encode(core: Any, text: str, add_special: bool, offsets: bool = False) -> Any:
    # Unlike `encode`, the batch calls release the GIL.
    encode = core.encode_batch if offsets else core.encode_batch_fast
    return encode([text], add_special_tokens=add_special)[0]


class _Unmarked:
    """The same pipeline, with some tokens answering only to secret aliases.

    Encoding a whole prompt with it, rather than its texts one by one, keeps what depends on a
    token's neighbours: stripped whitespace, and the space added at the very start.
    """

    def __init__(self, core: Any, barred: frozenset[int], unknown_id: int | None) -> None:
        self._core = tokenizers.Tokenizer(core.model)
        for stage in ("normalizer", "pre_tokenizer", "post_processor"):
            if (value := getattr(core, stage)) is not None:
                setattr(self._core, stage, value)
        secret = secrets.token_hex(8)
        self.aliases = {token_id: f"\0{secret}:{token_id}\0" for token_id in barred}
        added = core.get_added_tokens_decoder()
        twins = {
            token_id: tokenizers.AddedToken(
                self.aliases[token_id], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
            )
            if token_id in barred
            else token
            for token_id, token in added.items()
        }
        self._core.add_tokens(list(twins.values()))
        self._real_ids = {self._core.token_to_id(t.content): i for i, t in twins.items()}
        # Unigram and word-level models hold special tokens in their own vocabulary too.
        self._in_model = {i for i in barred - {unknown_id} if core.model.id_to_token(i) is not None}

    def encode(
        self, text: str, add_special: bool, offsets: bool = False
    ) -> tuple[list[int], list[Span]]:
        encoding = _encode(self._core, text, add_special, offsets)
        ids: list[int] = []
        spans: list[Span] = []
        for token_id, span, is_wrapper in zip(
            encoding.ids, encoding.offsets, encoding.special_tokens_mask, strict=True
        ):
            if is_wrapper:
                real_ids = [token_id]
            elif token_id in self._in_model:
                real_ids = self._spell_out(token_id)
            else:
                real_ids = [self._real_ids.get(token_id, token_id)]
            ids += real_ids
            spans += [span] * len(real_ids)
        return ids, spans

    def _spell_out(self, token_id: int) -> list[int]:
        model = self._core.model
        return [token.id for char in model.id_to_token(token_id) for token in model.tokenize(char)]


class _LibraryDecoder:
    """For decoders under which a token's text depends on its neighbours."""

    def __init__(self, core: Any, skip_special: bool, context: Sequence[int]) -> None:
        self._core = core
        self._stream = DecodeStream(skip_special_tokens=skip_special)
        decode(self, context[-8:])

    def push(self, token_id: int) -> str:
        return self._stream.step(self._core, token_id) or ""

    def flush(self) -> str:
        return ""


def _decoder_types(state: Mapping[str, Any] | None) -> Iterator[str]:
    if state and state["type"] == "Sequence":
        for part in state["decoders"]:
            yield from _decoder_types(part)
    elif state:
        yield "StripEnd" if state.get("stop") else state["type"]


def _add_declared_tokens(core: Any, config: Mapping[str, Any], folder: Path) -> None:
    """Registers the tokens that only the files beside tokenizer.json declare."""
    known = {token.content: token for token in core.get_added_tokens_decoder().values()}
    for token_id, entry in declared_tokens(config, folder).items():
        if (content := entry["content"]) not in known:
            flags = {flag: entry[flag] for flag in (*_FLAGS, "special") if flag in entry}
            known[content] = tokenizers.AddedToken(content, **flags)
            core.add_tokens([known[content]])
            if (actual := core.token_to_id(content)) != token_id:
                raise StartupError(
                    f"{folder / 'tokenizer_config.json'} gives {content!r} the id {token_id}, "
                    f"but in tokenizer.json it gets {actual}. Download both again."
                )
    for content in special_spellings(config):
        if content not in known:
            core.add_special_tokens([content])
        elif not known[content].special:
            flags = {flag: getattr(known[content], flag) for flag in _FLAGS}
            core.add_special_tokens([tokenizers.AddedToken(content, special=True, **flags)])
