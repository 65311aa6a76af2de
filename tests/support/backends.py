"""Every backend on real files, each beside the library that defines its ids."""

import base64
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import sentencepiece
import tiktoken
import tokenizers
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from harness.processes import SMOLLM2
from tests.support import files
from tokenwire_server.tokenizers.base import TokenizerSource
from tokenwire_server.tokenizers.registry import load_tokenizer


@dataclass
class Backend:
    tokenizer: Any
    encode: Any
    """The reference's ids for a text, with no special token added."""
    decode: Any
    wrap: Any
    """The same with the special tokens that the reference adds."""
    lossless: bool = True


def _huggingface(name, lossless=True):
    reference = tokenizers.Tokenizer.from_file(str(files.hub_files(name) / "tokenizer.json"))
    return Backend(
        load_tokenizer("huggingface", TokenizerSource(files.hub_files(name))),
        lambda text: reference.encode(text, add_special_tokens=False).ids,
        partial(reference.decode, skip_special_tokens=False),
        lambda text: reference.encode(text).ids,
        lossless,
    )


def _mistral(path):
    reference = MistralTokenizer.from_file(path).instruct_tokenizer.tokenizer
    return Backend(
        load_tokenizer("mistral", TokenizerSource(path)),
        partial(reference.encode, bos=False, eos=False),
        reference.decode,
        partial(reference.encode, bos=True, eos=False),
    )


def _sentencepiece(path, lossless):
    reference = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return Backend(
        load_tokenizer("sentencepiece", TokenizerSource(path)),
        reference.encode,
        reference.decode,
        partial(reference.encode, add_bos=reference.bos_id() >= 0),
        lossless,
    )


def _sentencepiece_with_config():
    """Its tokens are ones that no example spells, and a gap lies between the last two."""
    declared = {"31999": {"content": "<|renamed|>"}, "32000": {"content": "<|added|>"}}
    declared["32005"] = {"content": "<|last|>", "special": True}
    config = {"added_tokens_decoder": declared, "eos_token": "<|renamed|>"}
    content = {"tokenizer.model": files.mistral_file(1), "tokenizer_config.json": config}
    return _sentencepiece(files.new_folder(content) / "tokenizer.model", lossless=True)


@cache
def gpt2_rank_file():
    from tiktoken.load import data_gym_to_mergeable_bpe_ranks

    folder = files.new_folder()
    tokenizers.Tokenizer.from_file(str(files.hub_files(files.GPT2) / "tokenizer.json")).model.save(
        str(folder)
    )
    ranks = data_gym_to_mergeable_bpe_ranks(str(folder / "merges.txt"), str(folder / "vocab.json"))
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items())
    return files.new_folder({"gpt2.tiktoken": "".join(lines)}) / "gpt2.tiktoken", ranks


def _ranks():
    from tiktoken_ext.openai_public import r50k_pat_str

    path, ranks = gpt2_rank_file()
    reference = tiktoken.Encoding(
        "", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens={}
    )
    options = {"pattern": "gpt2", "special_tokens": '["<|endoftext|>"]'}
    return Backend(
        load_tokenizer("tiktoken", TokenizerSource(path, options)),
        reference.encode,
        reference.decode,
        reference.encode,
    )


def kimi_folder():
    path, ranks = gpt2_rank_file()
    return files.new_folder(files.kimi_files(path, len(ranks)))


def _kimi():
    """The expression is the `pat_str` of Moonshot's tokenization_kimi.py."""
    upper, lower = (
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    )
    words = [
        r"[^\r\n\p{L}\p{N}]?" + letters + "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
        for letters in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    ]
    others = [r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
    pattern = "|".join([r"[\p{Han}]+", *words, *others])
    reference = tiktoken.Encoding(
        "", pat_str=pattern, mergeable_ranks=gpt2_rank_file()[1], special_tokens={}
    )
    tokenizer = load_tokenizer("tiktoken", TokenizerSource(kimi_folder()))
    return Backend(tokenizer, reference.encode, reference.decode, reference.encode)


def _megatron():
    """Tekken's vocabulary is in Megatron's layout, so mistral-common is its reference."""
    path = files.new_folder({"vocab.json": files.shipped_tekken()["vocab"]}) / "vocab.json"
    tekken = backend(files.TEKKEN.name)
    tokenizer = load_tokenizer("tiktoken", TokenizerSource(path, {"pattern": "megatron-v2"}))
    return Backend(tokenizer, tekken.encode, tekken.decode, tekken.wrap)


def _byte():
    options = {"special_tokens": '["<s>", "</s>"]', "bos_token": "<s>", "eos_token": "</s>"}
    return Backend(
        load_tokenizer("byte", TokenizerSource(files.new_folder(), options)),
        lambda text: list(text.encode()),
        lambda ids: bytes(ids).decode(),
        lambda text: [256, *text.encode()],
    )


_MAKERS = {
    "gpt2": partial(_huggingface, files.GPT2),
    "smollm2": partial(_huggingface, SMOLLM2, lossless=False),  # It lacks some control bytes.
    "t5": partial(_huggingface, files.T5, lossless=False),
    "bert": partial(_huggingface, files.BERT, lossless=False),
    "xlm-roberta": partial(_huggingface, files.XLMR, lossless=False),
    **{path.name: partial(_mistral, path) for path in sorted(files.MISTRAL_DATA.glob("*to*en*"))},
    **{path.name: partial(_mistral, path) for path in sorted(files.MISTRAL_DATA.glob("tekken*"))},
    "sentencepiece-bpe": lambda: _sentencepiece(files.mistral_file(1), lossless=True),
    "sentencepiece-unigram": lambda: _sentencepiece(
        files.hub_files(files.T5) / "spiece.model", lossless=False
    ),
    "sentencepiece-with-config": _sentencepiece_with_config,
    "tiktoken-ranks": _ranks,
    "tiktoken-kimi": _kimi,
    "tiktoken-megatron": _megatron,
    "byte": _byte,
}
NAMES = list(_MAKERS)


@cache
def backend(name):
    return _MAKERS[name]()
