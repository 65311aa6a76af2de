"""Prompts that ask a code model for what lies between two texts."""

from tokenwire_server.tokenizers.base import Tokenizer

# What goes before the prefix, before the suffix, and before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen and CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder and Granite
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("[PREFIX]", "[SUFFIX]"),  # Mistral
)


def obstacle(tokenizer: Tokenizer) -> str:
    return "" if _marker_ids(tokenizer) else "the tokenizer has no markers for it"


def infilling_ids(tokenizer: Tokenizer, prefix: str, suffix: str) -> list[int]:
    before_prefix, before_suffix, *before_middle = markers = _marker_ids(tokenizer)
    segments: list[str | int] = [before_prefix, prefix, before_suffix, suffix, *before_middle]
    if not before_middle:  # Mistral's models take the suffix first, and go on from the prefix.
        # Importing Mistral's library is slow, so other models' servers never do.
        from mistral_common.protocol.fim.request import FIMRequest

        from tokenwire_server.tokenizers.backends.mistral import MistralTokenizer

        if isinstance(tokenizer, MistralTokenizer):
            request = FIMRequest(prompt=prefix, suffix=suffix)
            return list(tokenizer.reference.encode_fim(request).tokens)
        segments = segments[2:] + segments[:2]
    return [*tokenizer.prefix_ids, *tokenizer.encode_segments(segments, frozenset(markers))]


def _marker_ids(tokenizer: Tokenizer) -> list[int]:
    for spellings in _MARKERS:
        ids = [token_id for token_id in map(tokenizer.token_id, spellings) if token_id is not None]
        if len(ids) == len(spellings):
            return ids
    return []
