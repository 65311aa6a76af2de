"""vLLM's AsyncLLM as an engine: ids in, ids out, and no detokenizing of its own."""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

from transformers import PreTrainedTokenizerFast
from vllm import envs
from vllm.inputs import tokens_input
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job
from tokenwire_server.engines.base import Abort, Outbox
from tokenwire_server.engines.vllm import patches
from tokenwire_server.engines.vllm.arguments import engine_config
from tokenwire_server.engines.vllm.conversions import (
    failure_of,
    sampling_params,
    step_of,
    translate_error,
)
from tokenwire_server.engines.vllm.images import VllmImages
from tokenwire_server.engines.vllm.signals import shielding_children
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.startup import StartupError, one_line


class _StepCounter(StatLoggerBase):  # type: ignore[misc]
    """vLLM reports to its statistics loggers after each step, also one that gave no token."""

    def __init__(self) -> None:
        self.steps = 0

    def record(self, *_: Any, **__: Any) -> None:
        self.steps += 1

    def log_engine_initialized(self) -> None:
        pass


class VllmEngine:
    name = "vllm"

    def __init__(self, arguments: Any, no_grammars_because: str = "") -> None:
        """Blocks until the weights are loaded. Call it outside the event loop's thread."""
        self._counter = counter = _StepCounter()
        try:
            config = engine_config(arguments)
            if (runner := config.model_config.runner_type) != "generate":
                raise ValueError(f"it is a {runner} model, and Tokenwire serves only generation")
            with shielding_children():
                self._llm = AsyncLLM.from_vllm_config(
                    config,
                    usage_context=UsageContext.OPENAI_API_SERVER,
                    stat_loggers=[lambda *_: counter],
                    enable_log_requests=arguments.enable_log_requests,
                    aggregate_engine_logging=arguments.aggregate_engine_logging,
                    disable_log_stats=arguments.disable_log_stats,
                )
        except Exception as error:
            raise StartupError(f"vLLM failed to start: {one_line(error)}") from error
        envs.enable_envs_cache()  # Otherwise vLLM reads its variables anew for each request.
        patches.remember_eos_id(self._llm)
        self._can_bypass = patches.can_bypass_collector(config)
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        limit = config.model_config.max_logprobs
        self.max_logprobs: int = limit if limit >= 0 else self.vocab_size
        self.batch_size: int = (
            config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        )
        self.missing: dict[Capability, str] = {}
        if config.scheduler_config.policy != "priority":
            self.missing[Capability.PRIORITY] = (
                "vLLM was started without --scheduling-policy priority"
            )
        if why := no_grammars_because or _grammar_obstacle(config, self._llm.renderer.tokenizer):
            self.missing[Capability.STRUCTURED_OUTPUT] = why
        self.image_processor: ImageProcessor | None
        self.image_processor = self._images = VllmImages.of(self._llm.renderer)
        # vLLM aborts every request that shares an id, so a caller's id is never used.
        self._ids = map(str, itertools.count())
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_logging = False

    @property
    def heartbeat(self) -> int:
        return self._counter.steps

    @property
    def active_jobs(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        if not self._is_logging:  # The constructor had no event loop to start it on.
            self._is_logging = True
            self._spawn(self._log_statistics())
        request_id = next(self._ids)
        try:
            collector = await self._submit(request_id, job)
        except BaseException as error:
            self._abort(request_id)
            raise translate_error(error) if isinstance(error, Exception) else error from None
        # The collector keeps this task alive, for as long as it waits there.
        relay = asyncio.create_task(self._relay(request_id, collector, job, outbox))

        def abort() -> None:
            if not relay.done():
                relay.cancel()
                self._abort(request_id)

        return abort

    def close(self) -> None:
        self._llm.shutdown()

    async def _submit(self, request_id: str, job: Job) -> Any:
        images = self._images if job.prompt.spans else None
        try:
            if images:
                prompt = images.prompt_of(job)
            else:
                prompt = tokens_input(job.prompt.ids, cache_salt=job.cache_salt or None)
            return await self._llm.add_request(
                request_id, prompt, sampling_params(job.sampling), priority=job.priority
            )
        except BaseException:
            if images:
                images.forget(job)
            raise

    async def _relay(self, request_id: str, collector: Any, job: Job, outbox: Outbox) -> None:
        """Moves a request's outputs from vLLM's collector to the outbox, until the last."""
        may_bypass = self._can_bypass and job.sampling.logprobs is None
        may_resend = bool(job.prompt.spans)
        try:
            while True:
                output = collector.get_nowait() or await collector.get()
                delta = output.outputs[0]
                if delta.token_ids:
                    outbox.put(step_of(job, output))
                    may_resend = False
                elif may_resend and self._images and delta.finish_reason == "error":
                    # This is how the engine says that an image has left its cache.
                    self._images.forget(job)
                    collector, may_resend = await self._submit(request_id, job), False
                    continue
                if output.finished:
                    outbox.put(failure_of(delta.finish_reason))
                    return
                # The collector is empty at this moment, so later ids cannot overtake any.
                if may_bypass and delta.token_ids:
                    patches.bypass_collector(self._llm, collector.request_id, outbox)
                    may_bypass = False
        except Exception as error:
            outbox.put(translate_error(error))
            self._abort(request_id)  # If the error is ours, vLLM still runs the request.

    async def _log_statistics(self) -> None:
        """vLLM's loggers hold what they record until they are told to write it."""
        while not self.is_dead:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._llm.do_log_stats()

    def _abort(self, request_id: str) -> None:
        async def abort() -> None:
            if not self.is_dead:
                await self._llm.abort(request_id)

        self._spawn(abort())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task, and holds it until it ends: the event loop alone would not."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task


def _grammar_obstacle(config: Any, tokenizer: Any) -> str:
    """vLLM builds a grammar's masks from its own tokenizer, and can do so only for two kinds."""
    if (backend := config.structured_outputs_config.backend) != "guidance":
        return f"vLLM was started with the {backend} backend, not guidance"
    if hasattr(tokenizer, "is_tekken"):
        return "" if tokenizer.is_tekken else "vLLM has no grammars for SentencePiece files"
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        return ""
    return "vLLM has grammars only for a tokenizer.json or a tekken.json"
