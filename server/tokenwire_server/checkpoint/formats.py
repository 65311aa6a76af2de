"""Decides, from file names alone, which format a model is read in and which files that takes."""

import re
from collections.abc import Collection
from enum import StrEnum

_MISTRAL_TOKENIZER = re.compile(r"[^/]*tekken[^/]*\.json|[^/]*\.model\.v\d+(m\d+)?")
_MISTRAL_WEIGHTS = re.compile(r"consolidated[^/]*\.safetensors(\.index\.json)?")
_SMALL_FILE = re.compile(
    r"[^/]*\.(json|jinja|txt|model|tiktoken|py)|additional_chat_templates/[^/]*\.jinja"
)
# transformers' name for each module of a dense model in Mistral's format.
MISTRAL_NAMES = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wq": "self_attn.q_proj",
    "attention.wk": "self_attn.k_proj",
    "attention.wv": "self_attn.v_proj",
    "attention.wo": "self_attn.o_proj",
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}


class CheckpointFormat(StrEnum):
    HUGGINGFACE = "huggingface"
    MISTRAL = "mistral"

    @property
    def other(self) -> "CheckpointFormat":
        return (
            CheckpointFormat.HUGGINGFACE
            if self is CheckpointFormat.MISTRAL
            else CheckpointFormat.MISTRAL
        )

    @property
    def config_file(self) -> str:
        return "params.json" if self is CheckpointFormat.MISTRAL else "config.json"

    @property
    def weights_file(self) -> str:
        return (
            "consolidated.safetensors" if self is CheckpointFormat.MISTRAL else "model.safetensors"
        )


def mistral_tokenizer_file(files: Collection[str]) -> str | None:
    """tekken.json if there is one, else the SentencePiece model of the highest version."""

    def rank(name: str) -> tuple[bool, bool, list[int]]:
        numbers = [int(number) for number in re.findall(r"\d+", name.rpartition(".model")[2])]
        return name == "tekken.json", name.endswith(".json"), numbers

    return max(filter(_MISTRAL_TOKENIZER.fullmatch, files), key=rank, default=None)


def weight_files(files: Collection[str], format: CheckpointFormat) -> list[str]:
    """The weights at the top of the folder, and their index."""
    if format is CheckpointFormat.MISTRAL:
        return sorted(filter(_MISTRAL_WEIGHTS.fullmatch, files))
    for pattern in (
        r"(?!consolidated)[^/]*\.safetensors(\.index\.json)?",
        r"pytorch_model[^/]*\.bin(\.index\.json)?",
    ):
        if found := sorted(name for name in files if re.fullmatch(pattern, name)):
            return found
    return []


def mistral_weights_anywhere(files: Collection[str]) -> list[str]:
    """vLLM takes these for a sign of Mistral's format, even in a subfolder."""
    return [name for name in files if _MISTRAL_WEIGHTS.fullmatch(name.rpartition("/")[2])]


def small_files(files: Collection[str]) -> set[str]:
    """Every config, tokenizer and template file, of either format."""
    return {
        name
        for name in files
        if (_SMALL_FILE.fullmatch(name) or _MISTRAL_TOKENIZER.fullmatch(name))
        and not name.endswith(".index.json")
    }


def small_files_of(files: Collection[str], format: CheckpointFormat) -> set[str]:
    tokenizer = mistral_tokenizer_file(files)
    if format is CheckpointFormat.MISTRAL:
        # config.json may state what params.json leaves out, and vLLM looks there too.
        configs = {"params.json", "config.json", "generation_config.json"}
        return {*configs, tokenizer or "tokenizer.model"} & set(files)
    unused = {"params.json", tokenizer if "tokenizer.json" in files else None}
    return {name for name in small_files(files) if name not in unused}


def decide(files: Collection[str]) -> tuple[CheckpointFormat, str]:
    """Returns the format and the reason. Whether weights will be loaded plays no part."""
    weights, tokenizer = (
        weight_files(files, CheckpointFormat.MISTRAL),
        mistral_tokenizer_file(files),
    )
    if "config.json" not in files:
        if "params.json" in files:
            return CheckpointFormat.MISTRAL, "params.json is there and config.json is not"
        if weights or (tokenizer and "tokenizer.json" not in files):
            return (
                CheckpointFormat.MISTRAL,
                f"{tokenizer or weights[0]} is there and config.json is not",
            )
        return CheckpointFormat.HUGGINGFACE, "no Mistral-format files are there"
    if "params.json" not in files:
        return CheckpointFormat.HUGGINGFACE, "config.json is there and params.json is not"
    if weights and tokenizer:
        return CheckpointFormat.MISTRAL, "both formats are there, and Mistral's own is complete"
    if not weight_files(files, CheckpointFormat.HUGGINGFACE) and (weights or tokenizer):
        return CheckpointFormat.MISTRAL, "both configs are there, but no Hugging Face weights"
    lacking = "tekken.json" if weights else "consolidated.safetensors"
    return CheckpointFormat.HUGGINGFACE, f"params.json is there too, but {lacking} is not"
