"""Joins the features of a prompt's images into the arguments of one forward pass."""

from typing import Any

import torch
from torch.nn.functional import pad

from tokenwire_server.chat.prompt import Prompt

# These have an entry for each token, which says whether it is an image's.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def image_arguments(prompt: Prompt, model: Any) -> dict[str, torch.Tensor]:
    """For a pass over the prompt up to the end of its last image."""
    arguments = {}
    for name in prompt.spans[0].features.keys() - {"input_ids", "attention_mask"}:
        tensors = [torch.as_tensor(span.features[name]) for span in prompt.spans]
        joined = _token_types(prompt, tensors) if name in _TOKEN_TYPES else _stacked(tensors)
        arguments[name] = joined.to(
            model.device, model.dtype if joined.is_floating_point() else None
        )
    return arguments


def position_shift(model: Any) -> int:
    """Qwen's models give an image fewer positions than tokens, and note the difference."""
    deltas = getattr(model.base_model, "rope_deltas", None)
    return 0 if deltas is None else int(deltas)


def _token_types(prompt: Prompt, tensors: list[torch.Tensor]) -> torch.Tensor:
    types = torch.zeros((1, prompt.spans[-1].end), dtype=tensors[0].dtype)
    for span, tensor in zip(prompt.spans, tensors, strict=True):
        types[0, span.start : span.end] = tensor[0, span.lead : span.lead + span.end - span.start]
    return types


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Pads with zeros to the largest shape, as a processor does with a batch."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]

    def padded(tensor: torch.Tensor) -> torch.Tensor:
        lacking = [wanted - size for wanted, size in zip(largest, tensor.shape[1:], strict=True)]
        return pad(tensor, [side for count in reversed(lacking) for side in (0, count)])

    return torch.cat(list(map(padded, tensors)))
