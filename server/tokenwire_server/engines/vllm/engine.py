"""vLLM's AsyncLLM as an engine: ids in, ids out, and no detokenizing of its own."""

import asyncio
import itertools
import logging
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from vllm import envs
from vllm.exceptions import GracefulHTTPError, RetryableRequestError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from tokenwire import errors
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job, Sampling, Score, Step
from tokenwire_server.engines.base import Abort, Outbox
from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)


class VllmEngine:
    name = "vllm"
    heartbeat = 0

    def __init__(self, arguments: Any, no_grammars_because: str = "") -> None:
        """Blocks until the weights are loaded. Call it outside the event loop's thread."""
        try:
            self._llm = AsyncLLM.from_engine_args(arguments)
            # vLLM would look these up for each request, at a fifteenth of a short one's cost.
            envs.enable_envs_cache()
            self._llm.renderer.get_eos_token_id = cache(self._llm.renderer.get_eos_token_id)
        except Exception as error:
            raise StartupError(f"vLLM failed to start: {one_line(error)}") from error
        config = self._llm.vllm_config
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        limit = config.model_config.max_logprobs
        self.max_logprobs: int = limit if limit >= 0 else self.vocab_size
        self.missing: dict[Capability, str] = {}
        if config.scheduler_config.policy != "priority":
            self.missing[Capability.PRIORITY] = (
                "vLLM was started without --scheduling-policy priority"
            )
        if (backend := config.structured_outputs_config.backend) != "guidance":
            no_grammars_because = f"vLLM was started with the {backend} backend, not guidance"
        if no_grammars_because:
            self.missing[Capability.STRUCTURED_OUTPUT] = no_grammars_because
        # vLLM aborts every request that shares an id, so a caller's id is never used.
        self._ids = map(str, itertools.count())
        self._aborts: set[asyncio.Task[None]] = set()

    @property
    def active_jobs(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        request_id = next(self._ids)
        prompt = tokens_input(job.prompt.ids, cache_salt=job.cache_salt or None)
        try:
            collector = await self._llm.add_request(
                request_id, prompt, _sampling_params(job.sampling), priority=job.priority
            )
        except BaseException as error:
            self._abort(request_id)
            raise _translate(error) if isinstance(error, Exception) else error from None
        relay = _Relay(self._llm, collector, job, outbox)
        return lambda: None if relay.has_ended else self._abort(request_id)

    def close(self) -> None:
        self._llm.shutdown()

    def _abort(self, request_id: str) -> None:
        async def abort() -> None:
            if not self.is_dead:
                await self._llm.abort(request_id)

        self._aborts.add(task := asyncio.create_task(abort()))
        task.add_done_callback(self._aborts.remove)


class _Relay:
    """Passes a request's outputs on as vLLM makes them, with no task to wake in between."""

    def __init__(self, llm: Any, collector: Any, job: Job, outbox: Outbox) -> None:
        self.has_ended = False
        self._job = job
        self._outbox = outbox
        self._state = llm.output_processor.request_states.get(collector.request_id)
        collector.put = self._put
        if collector.output is not None:
            self._put(collector.output)

    def _put(self, output: Any) -> None:
        """Must not raise: it runs in the one task that handles every request's outputs."""
        if isinstance(output, Exception):
            self._end(_translate(output))
            return
        try:
            delta = output.outputs[0]
            if delta.token_ids:
                self._outbox.put(_step(self._job, output))
            if output.finished:
                self._end(_failure(delta.finish_reason))
            elif delta.token_ids and self._job.sampling.logprobs is None:
                _take_shortcut(self._state, self._outbox)
        except Exception as error:  # Ours, so vLLM still runs the job, and it must be aborted.
            self._state = None
            self._outbox.put(_translate(error))

    def _end(self, failure: Exception | None) -> None:
        self.has_ended, self._state = True, None
        self._outbox.put(failure)


def _take_shortcut(state: Any, outbox: Outbox) -> None:
    """Between a request's first output and its last, takes the ids before vLLM wraps them.

    If a release stops calling this method, its outputs simply keep coming the long way.
    """

    def make_output(
        new_token_ids: Any, pooling_output: Any, finish_reason: Any, *rest: Any, **named: Any
    ) -> Any:
        if finish_reason is not None:
            del state.make_request_output
            return state.make_request_output(
                new_token_ids, pooling_output, finish_reason, *rest, **named
            )
        if new_token_ids:
            outbox.put(Step(new_token_ids))
        return None

    if state and state.stream_interval == 1:
        state.make_request_output = make_output


def _sampling_params(sampling: Sampling) -> Any:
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
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
        structured_outputs=StructuredOutputsParams(grammar=sampling.grammar)
        if sampling.grammar
        else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _step(job: Job, output: Any) -> Step:
    delta = output.outputs[0]
    step = Step(delta.token_ids, cached_tokens=output.num_cached_tokens or 0)
    if job.sampling.logprobs is not None and delta.logprobs:
        step.scores = _scores(step.token_ids, delta.logprobs, job.sampling.logprobs)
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
        scores.append(Score(token_id, entries[token_id].logprob, top))
    return scores


def _failure(finish_reason: str) -> errors.TokenwireError | None:
    if finish_reason == "abort":
        return errors.UnavailableError("the engine aborted the request")
    if finish_reason == "error":
        return errors.InternalError("the engine failed on this request")
    return None


def _translate(error: Exception) -> errors.TokenwireError:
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
