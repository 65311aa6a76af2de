"""A tiktoken rank file, or Megatron's JSON vocabulary."""

import base64
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import tiktoken

from tokenwire.errors import InvalidRequestError
from tokenwire_server.checkpoint.files import parse_json, read_text
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.tokenizers import config
from tokenwire_server.tokenizers.base import Tokenizer, TokenizerSource, fingerprint_of

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_UPPER_NOT_HAN, _LOWER_NOT_HAN = (letters[:-1] + r"&&[^\p{Han}]]" for letters in (_UPPER, _LOWER))
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "gpt2": r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s",
    "cl100k": rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}++|\p{{N}}{{1,3}}+"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
    "o200k": rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
    "llama3": rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "kimi": rf"[\p{{Han}}]+|{_LEAD}{_UPPER_NOT_HAN}*{_LOWER_NOT_HAN}+{_CONTRACTION}?"
    rf"|{_LEAD}{_UPPER_NOT_HAN}+{_LOWER_NOT_HAN}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}",
    "megatron-v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}"
    r"| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "megatron-v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
# The classes that a tokenizer_config.json may name, whose code is known to use one of the patterns.
_PATTERN_OF_CLASS = {"tokenization_kimi.TikTokenTokenizer": "kimi"}
_MEGATRON_SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>"]


@contextmanager
def splitter_failures() -> Iterator[None]:
    """tiktoken's regex engine gives up on runs of about a million spaces, sometimes by a panic."""
    try:
        yield
    except BaseException as error:
        if type(error).__name__ != "PanicException" and "regex" not in str(error).lower():
            raise
        raise InvalidRequestError(
            "the text has a run of like characters that is too long for this tokenizer"
        ) from None


class TiktokenTokenizer(Tokenizer):
    option_names = config.SPECIAL_TOKEN_OPTIONS | {"pattern", "vocab_size", "num_special_tokens"}

    def __init__(
        self,
        pattern: str,
        ranks: dict[bytes, int],
        special: Mapping[str, int],
        added: Mapping[str, int],
    ) -> None:
        if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
            raise StartupError(f"The vocabulary has no token for the byte {missing[0]:#04x}.")
        try:
            self._encoding = tiktoken.Encoding(
                "tokenwire", pat_str=pattern, mergeable_ranks=ranks, special_tokens=dict(added)
            )
        except ValueError as error:
            raise StartupError(f"--tokenizer-option pattern: {one_line(error)}") from None
        self.special_tokens, self.added_tokens = special, added
        self._by_id = {token_id: piece for piece, token_id in ranks.items()}
        self._by_id |= {
            token_id: spelling.encode() for spelling, token_id in {**special, **added}.items()
        }
        self.vocab_size = max(self._by_id) + 1

    @classmethod
    def load(cls, source: TokenizerSource) -> Self:
        path, options = _find_file(source.path), source.options
        declared = config.read_tokenizer_config(path.parent)
        pattern = _pattern(options, declared, path)
        added: dict[str, int] = {}
        text = read_text(path)
        try:
            if text.lstrip().startswith("["):
                ranks, special = _read_megatron(parse_json(text, path), source)
                names = {"bos_token": "<s>", "eos_token": "</s>"}
                names = {name: token for name, token in names.items() if token in special}
            else:
                ranks, names = _read_ranks(text, options), {}
                special = config.special_tokens_option(options, max(ranks.values()) + 1)
                if "special_tokens" not in options:
                    special, added = _declared_tokens(declared, ranks, path.parent)
        except (ValueError, LookupError, TypeError):
            raise StartupError(
                f"{path} is neither a tiktoken rank file nor a Megatron JSON vocabulary."
            ) from None
        tokenizer = cls(pattern, ranks, special, added)
        config.apply_bos_and_eos(tokenizer, {**names, **options})
        _apply_declared_bos_and_eos(tokenizer, declared)
        definition = (pattern, ranks, special, tokenizer.prefix_ids, *added.items())
        tokenizer.fingerprint = fingerprint_of(*definition)
        return tokenizer

    def encode_text(self, text: str) -> list[int]:
        return self.encode_segments([text], frozenset())

    def encode_segments(self, segments: Iterable[str | int], barred: frozenset[int]) -> list[int]:
        whole = {text for text, token_id in self.added_tokens.items() if token_id not in barred}
        ids: list[int] = []
        with splitter_failures():
            for segment in segments:
                if isinstance(segment, int):
                    ids.append(segment)
                else:
                    ids += self._encoding.encode(
                        segment, allowed_special=whole, disallowed_special=()
                    )
        return ids

    def piece(self, token_id: int) -> bytes | None:
        return self._by_id.get(token_id)


def _find_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for pattern in ("*.tiktoken", "tiktoken.model", "tokenizer.model", "*vocab*.json"):
        if found := sorted(path.glob(pattern)):
            return found[0]
    raise StartupError(f"{path} has no .tiktoken file. Name the vocabulary with --tokenizer.")


def _pattern(options: Mapping[str, str], declared: Mapping[str, Any], path: Path) -> str:
    classes = json.dumps(declared.get("auto_map"))
    implied = [name for known, name in _PATTERN_OF_CLASS.items() if known in classes]
    pattern = options.get("pattern", "".join(implied))
    if pattern in PATTERNS:
        return PATTERNS[pattern]
    if not set(pattern) & set("\\[.|"):  # Nothing, or a mistyped name.
        choices = ", ".join(f"pattern={name}" for name in PATTERNS)
        raise StartupError(
            f"{path} does not say how text is split. Give --tokenizer-option with one of "
            f"{choices}, or with pattern= and the regular expression."
        )
    return pattern


def _declared_tokens(
    declared: Mapping[str, Any], ranks: Mapping[bytes, int], folder: Path
) -> tuple[dict[str, int], dict[str, int]]:
    """The special tokens and the other added ones, which a rank file has no place for."""
    special: dict[str, int] = {}
    added: dict[str, int] = {}
    taken = set(ranks.values())
    for key, token in (declared.get("added_tokens_decoder") or {}).items():
        spelling, token_id = token["content"], int(key)
        if token_id not in taken:
            (special if token.get("special") else added)[spelling] = token_id
        elif ranks.get(spelling.encode()) != token_id:
            raise StartupError(
                f"{folder / 'tokenizer_config.json'} gives {spelling!r} the id {token_id}, which "
                "the vocabulary has for other text. Set --tokenizer-option special_tokens."
            )
    return special, added


def _apply_declared_bos_and_eos(tokenizer: Tokenizer, declared: Mapping[str, Any]) -> None:
    """Fills in what no option named. Unlike an option's BOS, this one is added only on request."""
    ids = {name: tokenizer.token_id(text) for name, text in config.named_tokens(declared).items()}
    if tokenizer.eos_token_id is None:
        tokenizer.eos_token_id = ids.get("eos_token")
    if tokenizer.bos_token_id is None and (bos := ids.get("bos_token")) is not None:
        tokenizer.bos_token_id = bos
        tokenizer.prefix_ids = (bos,) if declared.get("add_bos_token") else ()


def _read_ranks(text: str, options: Mapping[str, str]) -> dict[bytes, int]:
    for name in {"vocab_size", "num_special_tokens"} & options.keys():
        raise StartupError(f"--tokenizer-option {name} is only for Megatron's JSON vocabularies.")
    lines = (line.split() for line in text.splitlines() if line.strip())
    return {base64.b64decode(piece, validate=True): int(rank) for piece, rank in lines}


def _read_megatron(
    entries: list[dict[str, str]], source: TokenizerSource
) -> tuple[dict[bytes, int], dict[str, int]]:
    """Megatron puts its special tokens first, and uses as many ranks as the model has room for."""
    reserved = config.integer_option(source.options, "num_special_tokens", 1000) or 0
    size = config.integer_option(source.options, "vocab_size", 1 << 17) or 0
    special = config.special_tokens_option(source.options, 0)
    special = special or {token: i for i, token in enumerate(_MEGATRON_SPECIAL_TOKENS[:reserved])}
    if max(special.values(), default=-1) >= reserved:
        raise StartupError(f"--tokenizer-option special_tokens: the ids must be below {reserved}.")
    special |= {f"<SPECIAL_{i}>": i for i in sorted(set(range(reserved)) - set(special.values()))}
    ranks = {
        base64.b64decode(entry["token_bytes"]): int(entry["rank"]) + reserved
        for entry in entries
        if int(entry["rank"]) + reserved < size
    }
    return ranks, special
