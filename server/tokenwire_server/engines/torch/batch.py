"""Sequences that decode together over one left-padded KV cache."""

from typing import Any, Generic, TypeVar

import torch
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer
from transformers.modeling_outputs import CausalLMOutputWithPast

Row = TypeVar("Row")
# transformers renamed the argument and the output field within version 5.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class Batch(Generic[Row]):
    def __init__(self, row: Row, cache: Any, length: int, position_shift: int) -> None:
        self.rows = [row]
        self._cache = cache
        self._lengths = [length]
        self._shifts = [position_shift]

    @property
    def can_merge(self) -> bool:
        """Sliding-window and recurrent caches cannot be padded, so they run one to a batch."""
        return all(type(layer) is DynamicLayer for layer in self._cache.layers)

    def merge(self, other: "Batch[Row]") -> None:
        width = max(self._lengths + other._lengths)

        def stack(*states: torch.Tensor) -> torch.Tensor:
            return torch.cat([pad(state, (0, 0, width - state.shape[-2], 0)) for state in states])

        for ours, theirs in zip(self._cache.layers, other._cache.layers, strict=True):
            ours.keys, ours.values = (
                stack(ours.keys, theirs.keys),
                stack(ours.values, theirs.values),
            )
        self.rows += other.rows
        self._lengths += other._lengths
        self._shifts += other._shifts

    def keep(self, indices: list[int]) -> None:
        """Drops the other rows, and the padding that only they needed."""
        if len(indices) == len(self.rows):
            return
        self.rows = [self.rows[index] for index in indices]
        self._lengths = [self._lengths[index] for index in indices]
        self._shifts = [self._shifts[index] for index in indices]
        if indices:
            width = max(self._lengths)
            for layer in self._cache.layers:
                layer.keys = layer.keys[indices, :, -width:]
                layer.values = layer.values[indices, :, -width:]

    def decode(self, model: Any, token_ids: list[int]) -> torch.Tensor:
        """Feeds each row one token, and returns each row's next logits."""
        lengths = torch.tensor(self._lengths, device=model.device)[:, None]
        width = max(self._lengths)
        output = model(
            input_ids=torch.tensor(token_ids, device=model.device)[:, None],
            attention_mask=(torch.arange(width + 1, device=model.device) >= width - lengths).long(),
            position_ids=lengths + torch.tensor(self._shifts, device=model.device)[:, None],
            use_cache=True,
            **{CACHE: self._cache},
        )
        self._lengths = [length + 1 for length in self._lengths]
        logits: torch.Tensor = output.logits[:, -1].float().cpu()
        return logits
