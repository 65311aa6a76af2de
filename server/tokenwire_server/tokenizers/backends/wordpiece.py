"""BERT's tokenizer, for the older checkpoints that have only its vocab.txt."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers.implementations.bert_wordpiece import BertWordPieceTokenizer

from tokenwire_server.checkpoint import read_json
from tokenwire_server.tokenizers.config import named_tokens

# Other classes read a vocab.txt too, such as those for Japanese and for proteins, by other rules.
_CLASSES = {
    f"{family}Tokenizer{speed}"
    for family in ("Bert", "DistilBert", "Electra", "MobileBert", "SqueezeBert", "ConvBert")
    for speed in ("", "Fast")
}
_NAMES = ("unk_token", "sep_token", "cls_token", "pad_token", "mask_token")


def bert_tokenizer(vocabulary: str, config: Mapping[str, Any], folder: Path) -> Any:
    """`config` is tokenizer_config.json. Returns a `tokenizers.Tokenizer`."""
    kind = config.get("tokenizer_class") or read_json(folder / "config.json").get("tokenizer_class")
    if kind and kind not in _CLASSES:
        raise ValueError(f"only BERT's rules are known, and not those of {kind}")
    lines = vocabulary.removesuffix("\n").split("\n")
    return BertWordPieceTokenizer(
        {line.removesuffix("\r"): token_id for token_id, line in enumerate(lines)},
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
        **{name: text for name, text in named_tokens(config).items() if name in _NAMES},  # type: ignore[arg-type]
    )._tokenizer
