"""vLLM's AsyncLLM as an engine: ids in, ids out, and no detokenizing of its own."""

import itertools
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any

from vllm.exceptions import GracefulHTTPError, RetryableRequestError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError
from vllm.v1.metrics.stats import RequestStateStats

from tokenwire import errors
from tokenwire_server.engines.base import Job, Score, Step
from tokenwire_server.startup import StartupError, one_line

log = logging.getLogger(__name__)

# vLLM copies these into every delta, which is a twelfth of a token's cost. We never read the copy.
RequestStateStats.__copy__ = lambda self: self


class VllmEngine:
    name = "vllm"
    heartbeat = 0

    def __init__(self, arguments: Any, no_grammars_because: str = "") -> None:
        """Blocks until the weights are loaded. Call it outside the event loop's thread."""
        try:
            self._llm = AsyncLLM.from_engine_args(arguments)
        except Exception as error:
            raise StartupError(f"vLLM failed to start: {one_line(error)}") from error
        config = self._llm.vllm_config
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        limit = config.model_config.max_logprobs
        self.max_logprobs: int = limit if limit >= 0 else self.vocab_size
        self.unsupported: dict[str, str] = {}
        if config.scheduler_config.policy != "priority":
            self.unsupported["priority"] = "vLLM was started without --scheduling-policy priority"
        if (backend := config.structured_outputs_config.backend) != "guidance":
            no_grammars_because = f"vLLM was started with the {backend} backend, not guidance"
        if no_grammars_because:
            self.unsupported["structured_output"] = no_grammars_because
        # vLLM aborts every request that shares an id, so a caller's id is never used.
        self._ids = map(str, itertools.count())

    @property
    def active_jobs(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def generate(self, job: Job) -> AsyncGenerator[Step, None]:
        # AsyncLLM.generate is this same loop, but also aborts a job that has just finished.
        request_id, finished = next(self._ids), False
        wants_scores = job.logprobs is not None or job.prompt_logprobs is not None
        try:
            prompt = tokens_input(job.prompt_ids, cache_salt=job.cache_salt or None)
            mailbox = await self._llm.add_request(
                request_id, prompt, _sampling_params(job), priority=job.priority
            )
            while not finished:
                output = await mailbox.get()  # Deltas that were waiting come merged.
                finished, delta = output.finished, output.outputs[0]
                step = Step(delta.token_ids, (), (), output.num_cached_tokens or 0)
                if wants_scores:
                    _add_scores(step, job, output)
                if step.token_ids:
                    yield step
            if delta.finish_reason == "abort":
                raise errors.UnavailableError("the engine aborted the request")
            if delta.finish_reason == "error":
                raise errors.InternalError("the engine failed on this request")
        except errors.TokenwireError:
            raise
        except Exception as error:
            raise _translate(error) from error
        finally:
            if not finished and not self.is_dead:
                await self._llm.abort(request_id)

    def close(self) -> None:
        self._llm.shutdown()


def _sampling_params(job: Job) -> Any:
    return SamplingParams(
        max_tokens=job.max_tokens,
        min_tokens=job.min_tokens,
        ignore_eos=True,
        stop_token_ids=list(job.stop_ids),
        temperature=job.temperature,
        top_p=job.top_p,
        top_k=job.top_k,
        min_p=job.min_p,
        seed=job.seed,
        presence_penalty=job.presence_penalty,
        frequency_penalty=job.frequency_penalty,
        repetition_penalty=job.repetition_penalty,
        logit_bias=dict(job.logit_bias) or None,
        allowed_token_ids=list(job.allowed_ids) or None,
        logprobs=job.logprobs,
        prompt_logprobs=job.prompt_logprobs,
        structured_outputs=StructuredOutputsParams(grammar=job.grammar) if job.grammar else None,
        detokenize=False,
        output_kind=RequestOutputKind.DELTA,
        skip_clone=True,
    )


def _add_scores(step: Step, job: Job, output: Any) -> None:
    if job.logprobs is not None and (positions := output.outputs[0].logprobs):
        step.scores = _scores(step.token_ids, positions, job.logprobs)
    if job.prompt_logprobs is not None and (positions := output.prompt_logprobs):
        step.prompt_scores = _scores(job.prompt_ids[1:], positions[1:], job.prompt_logprobs)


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
