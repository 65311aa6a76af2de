"""Chooses one sequence's tokens, applying the options in vLLM's order."""

import math
from collections import Counter
from collections.abc import Sequence

import torch
from llguidance import LLMatcher

from tokenwire.errors import InternalError
from tokenwire_server.chat.job import Job, Score

_GREEDY_BELOW = 1e-5
_LOWEST_TEMPERATURE = 0.01


def score(logits: torch.Tensor, token_id: int, count: int, others: Sequence[int] = ()) -> Score:
    """With `others`, those ids are scored in place of the `count` likeliest."""
    logprobs = logits.float().log_softmax(-1)
    ids = list(others) or logprobs.topk(count).indices.tolist()
    pairs = list(zip(ids, logprobs[ids].tolist(), strict=True))
    rank = 1 + int((logprobs > logprobs[token_id]).sum())
    return Score(token_id, logprobs[token_id].item(), pairs, rank)


class Sampler:
    def __init__(self, job: Job, eos_ids: frozenset[int], grammar: LLMatcher | None) -> None:
        self._sampling = sampling = job.sampling
        self._prompt_ids = job.prompt.ids
        self._grammar = grammar
        # As in vLLM, `min_tokens` holds back an EOS even if it would not end the sequence.
        self._held_back = list(sampling.stop_ids | eos_ids)
        self._suppressed = torch.tensor(list(sampling.suppressed_ids), dtype=torch.long)
        self._counts: Counter[int] = Counter()
        self.generated = 0
        self._random = torch.Generator()
        if sampling.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(sampling.seed)

    def sample(self, logits: torch.Tensor) -> int:
        """Takes one position's float32 logits, on the CPU, and leaves them unchanged."""
        logits = self._penalize(self._restrict(logits.clone()))
        if not logits.max() > -math.inf:  # Also catches NaN.
            raise InternalError("the model gave no usable probability for any allowed token")
        greedy = self._sampling.temperature < _GREEDY_BELOW
        token_id = int(logits.argmax()) if greedy else self._draw(logits)
        if self._grammar and token_id not in self._sampling.stop_ids:
            self._grammar.consume_token(token_id)
        self._counts[token_id] += 1
        self.generated += 1
        return token_id

    def _restrict(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if self._grammar:
            allowed = bytearray(self._grammar.compute_logit_bias())
            if self._grammar.is_error():
                raise InternalError("the grammar became too complex to follow")
            logits[torch.frombuffer(allowed, dtype=torch.uint8)[: len(logits)] == 0] = -math.inf
        if sampling.allowed_ids:
            ids = list(sampling.allowed_ids)
            logits, unrestricted = torch.full_like(logits, -math.inf), logits
            logits[ids] = unrestricted[ids]
        if sampling.logit_bias:
            logits[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
        if self.generated < sampling.min_tokens:
            logits[self._held_back] = -math.inf
        logits[self._suppressed] = -math.inf
        return logits

    def _penalize(self, logits: torch.Tensor) -> torch.Tensor:
        sampling = self._sampling
        if (penalty := sampling.repetition_penalty) != 1:
            seen = list({*self._prompt_ids, *self._counts})
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._counts and (sampling.frequency_penalty or sampling.presence_penalty):
            counts = torch.tensor(list(self._counts.values()))
            logits[list(self._counts)] -= (
                counts * sampling.frequency_penalty + sampling.presence_penalty
            )
        return logits

    def _draw(self, logits: torch.Tensor) -> int:
        sampling = self._sampling
        weights = (logits / max(sampling.temperature, _LOWEST_TEMPERATURE)).softmax(-1)
        if sampling.min_p:
            weights[weights < sampling.min_p * weights.max()] = 0
        ids = None
        if sampling.top_k > 0 or sampling.top_p < 1:
            weights, ids = weights.topk(
                min(sampling.top_k, len(weights)) if sampling.top_k > 0 else len(weights)
            )
            mass_before = weights.cumsum(-1) - weights
            weights[1:][mass_before[1:] >= sampling.top_p * weights.sum()] = 0
        drawn = int(torch.multinomial(weights, 1, generator=self._random))
        return drawn if ids is None else int(ids[drawn])
