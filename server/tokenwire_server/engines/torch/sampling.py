"""Chooses one sequence's tokens, applying the options in vLLM's order."""

import math
from collections import Counter

import torch
from llguidance import LLMatcher

from tokenwire.errors import InternalError
from tokenwire_server.engines.base import Job, Score

_GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 0.01


def score(logits: torch.Tensor, token_id: int, count: int) -> Score:
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(count)
    pairs = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return Score(token_id, logprobs[token_id].item(), pairs)


class Sampler:
    def __init__(self, job: Job, eos_ids: frozenset[int], grammar: LLMatcher | None) -> None:
        self._job = job
        self._grammar = grammar
        # As in vLLM, `min_tokens` holds back an EOS even if it would not end the sequence.
        self._held_back = list(job.stop_ids | eos_ids)
        self._counts: Counter[int] = Counter()
        self.generated = 0
        self._random = torch.Generator()
        if job.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(job.seed)

    def sample(self, logits: torch.Tensor) -> int:
        """Takes one position's float32 logits, on the CPU, and leaves them unchanged."""
        logits = self._penalize(self._restrict(logits.clone()))
        if not logits.max() > -math.inf:  # Also catches NaN.
            raise InternalError("the model gave no usable probability for any allowed token")
        greedy = self._job.temperature < _GREEDY_BELOW
        token_id = int(logits.argmax()) if greedy else self._draw(logits)
        if self._grammar and token_id not in self._job.stop_ids:
            self._grammar.consume_token(token_id)
        self._counts[token_id] += 1
        self.generated += 1
        return token_id

    def _restrict(self, logits: torch.Tensor) -> torch.Tensor:
        job = self._job
        if self._grammar:
            allowed = bytearray(self._grammar.compute_logit_bias())
            if self._grammar.is_error():
                raise InternalError("the grammar became too complex to follow")
            logits[torch.frombuffer(allowed, dtype=torch.uint8)[: len(logits)] == 0] = -math.inf
        if job.allowed_ids:
            ids = list(job.allowed_ids)
            logits, unrestricted = torch.full_like(logits, -math.inf), logits
            logits[ids] = unrestricted[ids]
        if job.logit_bias:
            logits[list(job.logit_bias)] += torch.tensor(list(job.logit_bias.values()))
        if self.generated < job.min_tokens:
            logits[self._held_back] = -math.inf
        return logits

    def _penalize(self, logits: torch.Tensor) -> torch.Tensor:
        job = self._job
        if (penalty := job.repetition_penalty) != 1:
            seen = list({*job.prompt_ids, *self._counts})
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._counts and (job.frequency_penalty or job.presence_penalty):
            counts = torch.tensor(list(self._counts.values()))
            logits[list(self._counts)] -= counts * job.frequency_penalty + job.presence_penalty
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        job = self._job
        weights = (logits / max(job.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
        if job.min_p:
            weights[weights < job.min_p * weights.max()] = 0
        ids = None
        if job.top_k > 0 or job.top_p < 1:
            weights, ids = weights.topk(
                min(job.top_k, len(weights)) if job.top_k > 0 else len(weights)
            )
            mass_before = weights.cumsum(-1) - weights
            weights[1:][mass_before[1:] >= job.top_p * weights.sum()] = 0
        drawn = int(torch.multinomial(weights, 1, generator=self._random))
        return drawn if ids is None else int(ids[drawn])
