"""A transformers model whose keys and values live in the blocks that vLLM hands out.

So a block that is stale, or another request's, changes the answer as it would on a GPU.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

Adapter = Mapping[str, tuple[torch.Tensor, torch.Tensor]]
"""Each adapted module's two matrices, with the scale already in the second."""


class PagedModel:
    def __init__(self, model_config: Any, block_size: int) -> None:
        self.module = load(model_config.model)
        self._block_size = block_size
        self._adapter: Adapter = {}
        self.cache = torch.empty(0)
        """By layer, keys or values, head, slot and dimension."""
        for name, layer in self.module.named_modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_hook(partial(self._add_adapter, name))

    def allocate(self, blocks: int) -> None:
        sample = self.module(torch.tensor([[0]]), use_cache=True).cache.layers
        _, heads, _, size = sample[0].keys.shape
        self.cache = torch.empty(len(sample), 2, heads, blocks * self._block_size, size)

    def copy_block(self, source: int, target: int) -> None:
        self.cache[..., self._slots([target]), :] = self.cache[..., self._slots([source]), :]

    def forward(
        self, ids: list[int], start: int, blocks: list[int], adapter: Adapter
    ) -> torch.Tensor:
        """The logits after each of `ids`, which follow the `start` ids that the blocks hold."""
        slots, past = self._slots(blocks), DynamicCache()
        for index, (keys, values) in enumerate(self.cache[..., slots[:start], :]):
            past.update(keys[None], values[None], index)
        self._adapter = adapter
        logits: torch.Tensor = self.module(torch.tensor([ids]), cache=past).logits[0]
        layers: Any = past.layers
        new = [torch.cat([layer.keys, layer.values])[:, :, start:] for layer in layers]
        self.cache[..., slots[start : start + len(ids)], :] = torch.stack(new)
        return logits

    def _slots(self, blocks: list[int]) -> torch.Tensor:
        firsts = torch.tensor(blocks)[:, None] * self._block_size
        return (firsts + torch.arange(self._block_size)).flatten()

    def _add_adapter(self, name: str, _: Any, inputs: Any, output: torch.Tensor) -> Any:
        if name not in self._adapter:
            return output
        down, up = self._adapter[name]
        return output + inputs[0] @ down.T @ up.T


def load(folder: str, **options: Any) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    return model.requires_grad_(False)
