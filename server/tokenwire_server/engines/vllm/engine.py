"""vLLM's AsyncLLM as an engine: ids in, ids out, and no detokenizing of its own."""

import asyncio
import itertools
from collections.abc import Coroutine
from typing import Any

from vllm import envs
from vllm.inputs import tokens_input
from vllm.v1.engine.async_llm import AsyncLLM

from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Job
from tokenwire_server.engines.base import Abort, Outbox
from tokenwire_server.engines.vllm import patches
from tokenwire_server.engines.vllm.conversions import (
    failure_of,
    sampling_params,
    step_of,
    translate_error,
)
from tokenwire_server.startup import StartupError, one_line


class VllmEngine:
    name = "vllm"
    heartbeat = 0

    def __init__(self, arguments: Any, no_grammars_because: str = "") -> None:
        """Blocks until the weights are loaded. Call it outside the event loop's thread."""
        try:
            self._llm = AsyncLLM.from_engine_args(arguments)
        except Exception as error:
            raise StartupError(f"vLLM failed to start: {one_line(error)}") from error
        envs.enable_envs_cache()  # Otherwise vLLM reads its variables anew for each request.
        config = self._llm.vllm_config
        self._can_bypass = patches.can_bypass_collector(config)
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
        self._tasks: set[asyncio.Task[None]] = set()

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
                request_id, prompt, sampling_params(job.sampling), priority=job.priority
            )
        except BaseException as error:
            self._abort(request_id)
            raise translate_error(error) if isinstance(error, Exception) else error from None
        relay = self._spawn(self._relay(request_id, collector, job, outbox))

        def abort() -> None:
            if not relay.done():
                relay.cancel()
                self._abort(request_id)

        return abort

    def close(self) -> None:
        self._llm.shutdown()

    async def _relay(self, request_id: str, collector: Any, job: Job, outbox: Outbox) -> None:
        """Moves a request's outputs from vLLM's collector to the outbox, until the last."""
        may_bypass = self._can_bypass and job.sampling.logprobs is None
        try:
            while True:
                output = collector.get_nowait() or await collector.get()
                delta = output.outputs[0]
                if delta.token_ids:
                    outbox.put(step_of(job, output))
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
