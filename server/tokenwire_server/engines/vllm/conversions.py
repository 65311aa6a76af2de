"""Our jobs to vLLM's parameters, and its outputs and errors back."""

import io
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from vllm.exceptions import GracefulHTTPError, RetryableRequestError, VLLMClientError
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.exceptions import EngineDeadError

from tokenwire import errors
from tokenwire_server.chat.job import Ending, Job, Sampling, Score, Step

log = logging.getLogger(__name__)


def sampling_params(sampling: Sampling, kv_transfer: dict[str, Any] | None = None) -> Any:
    return SamplingParams(
        max_tokens=sampling.max_tokens,
        min_tokens=sampling.min_tokens,
        ignore_eos=True,
        stop_token_ids=list(sampling.stop_ids),
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        min_p=sampling.min_p,
        seed=sampling.seed,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=sampling.repetition_penalty,
        logit_bias=dict(sampling.logit_bias) or None,
        allowed_token_ids=list(sampling.allowed_ids) or None,
        # vLLM's public field takes only texts. A bias would not do, as drafts rule biases out.
        _bad_words_token_ids=[[token_id] for token_id in sampling.suppressed_ids] or None,
        logprobs=None if sampling.scored_ids else sampling.logprobs,
        logprob_token_ids=list(sampling.scored_ids) or None,
        extra_args={"kv_transfer_params": kv_transfer} if kv_transfer else None,
        prompt_logprobs=sampling.prompt_logprobs,
        structured_outputs=StructuredOutputsParams(grammar=sampling.grammar)
        if sampling.grammar
        else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def step_of(job: Job, output: Any) -> Step:
    delta = output.outputs[0]
    step = Step(delta.token_ids, cached_tokens=output.num_cached_tokens or 0)
    sampling = job.sampling
    if sampling.scored_ids and delta.logprobs:
        step.scores = _chosen_scores(step.token_ids, delta.logprobs, sampling.scored_ids)
    elif sampling.logprobs is not None and delta.logprobs:
        step.scores = _scores(step.token_ids, delta.logprobs, sampling.logprobs)
    if sampling.returns_mask:
        masks = zip(step.scores, delta.sampling_mask.token_ids, strict=True)
        step.scores = [score._replace(mask=mask) for score, mask in masks]
    if output.finished and (job.kv_transfer or sampling.returns_experts):
        experts = io.BytesIO()
        if sampling.returns_experts and delta.routed_experts is not None:
            np.save(experts, delta.routed_experts)
        step.ending = Ending(output.kv_transfer_params, experts.getvalue())
    if job.sampling.prompt_logprobs is not None and (positions := output.prompt_logprobs):
        step.prompt_scores = _scores(
            job.prompt.ids[1:], positions[1:], job.sampling.prompt_logprobs
        )
    return step


def _scores(
    token_ids: Sequence[int], positions: list[Mapping[int, Any]], count: int
) -> list[Score]:
    """vLLM gives the top `count` tokens at each position, and the actual one if it is not there."""
    scores = []
    for token_id, entries in zip(token_ids, positions, strict=True):
        ranked = sorted(entries.items(), key=lambda item: item[1].rank)[:count]
        top = [(other, entry.logprob) for other, entry in ranked]
        scores.append(Score(token_id, entries[token_id].logprob, top, entries[token_id].rank))
    return scores


def _chosen_scores(
    token_ids: Sequence[int], positions: list[Mapping[int, Any]], chosen: Sequence[int]
) -> list[Score]:
    """For a chosen id, vLLM's rank is only its place in the request."""
    return [
        Score(
            token_id,
            entries[token_id].logprob,
            [(other, entries[other].logprob) for other in chosen],
            0 if token_id in chosen else entries[token_id].rank,
        )
        for token_id, entries in zip(token_ids, positions, strict=True)
    ]


def failure_of(finish_reason: str) -> errors.TokenwireError | None:
    if finish_reason == "abort":
        return errors.UnavailableError("the engine aborted the request")
    if finish_reason == "error":
        return errors.InternalError("the engine failed on this request")
    return None


def translate_error(error: Exception) -> errors.TokenwireError:
    if isinstance(error, EngineDeadError):
        return errors.UnavailableError("the engine has died")
    if isinstance(error, RetryableRequestError):
        return errors.UnavailableError("the engine is paused")
    if isinstance(error, GracefulHTTPError):
        return errors.OverloadedError(str(error), retry_after=1)
    if isinstance(error, VLLMClientError):
        return errors.InvalidRequestError(str(error))
    log.error("vLLM failed on a request", exc_info=error)
    return errors.InternalError("the engine failed on this request")
