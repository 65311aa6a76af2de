"""Texts as a model that embeds or reranks reads them."""

from tokenwire_server.tokenizers.base import Tokenizer
from tokenwire_server.tokenizers.slicing import SLICE, joined, slices
from tokenwire_server.tokenizers.spellings import Spellings


class PassageEncoder:
    """
    Attributes:
        before, after: The special tokens around a single text.
        pair: Those around a query and a document.
    """

    def __init__(self, tokenizer: Tokenizer, lower_case: bool) -> None:
        self._tokenizer = tokenizer
        self._lower_case = lower_case
        self._special = Spellings(tokenizer.special_tokens)
        self._controls = tokenizer.special_ids - {tokenizer.unknown_token_id}
        self.before, self.after = tokenizer.wrapping
        self.pair = tokenizer.pair_frame()

    def encode(self, text: str, prompt: str = "") -> list[int]:
        """Adds no special token. The model's own `prompt` may spell one, but the text cannot."""
        if len(text) <= 2 * SLICE:
            return self._encode(text, prompt)
        parts = slices(text, lambda a, b: self._encode(text[a:b], "" if a else prompt))
        return joined(part.ids for part in parts)

    def _encode(self, text: str, prompt: str) -> list[int]:
        segments = self._special.split(prompt) if prompt else []
        last = segments.pop() if segments and isinstance(segments[-1], str) else ""
        segments.append(f"{last}{text}")
        if self._lower_case:
            segments = [part.lower() if isinstance(part, str) else part for part in segments]
        if len(segments) == 1 and not self._special.pattern.search(whole := str(segments[0])):
            # This is the fast way. A normalizer can still make a marker out of other text.
            ids = self._tokenizer.encode(whole, add_special=False, parse_special=True)
            if self._controls.isdisjoint(ids):
                return ids
        return self._tokenizer.encode_segments(segments, frozenset())
