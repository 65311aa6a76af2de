"""Enough of a sampler for the tests: it applies no penalty, top-k, top-p or min-p."""

from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import LogprobsTensors


def sample(logits: torch.Tensor, params: Any, generated: int, grammar_mask: Any) -> int:
    """`generated` is how many ids the request has so far."""
    logits = logits.clone()
    for token_id, bias in (params.logit_bias or {}).items():
        logits[token_id] += bias
    if generated < params.min_tokens:
        logits[list(params.all_stop_token_ids)] = -torch.inf
    for (token_id,) in params.bad_words_token_ids or ():  # The server sends only single ids.
        logits[token_id] = -torch.inf
    if params.allowed_token_ids:
        is_allowed = torch.isin(torch.arange(len(logits)), torch.tensor(params.allowed_token_ids))
        logits[~is_allowed] = -torch.inf
    if grammar_mask is not None:
        bits = np.unpackbits(grammar_mask.view(np.uint8), bitorder="little")
        logits[bits[: len(logits)] == 0] = -torch.inf
    if not params.temperature:
        return int(logits.argmax())
    seed = None if params.seed is None else (params.seed % (1 << 64), generated)
    noise = torch.from_numpy(np.random.default_rng(seed).gumbel(size=len(logits)))
    return int((logits / params.temperature + noise).argmax())


def scored(logits: torch.Tensor, token_ids: list[int], count: int) -> Any:
    """For each row, its token and then the likeliest `count`, in vLLM's layout."""
    logprobs, chosen = logits.log_softmax(-1), torch.tensor(token_ids)[:, None]
    ids = torch.cat([chosen, logprobs.topk(count).indices], dim=1)
    ranks = (logprobs >= logprobs.gather(1, chosen)).sum(1)
    return LogprobsTensors(ids.int(), logprobs.gather(1, ids), ranks.int())
