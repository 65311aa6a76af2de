"""vLLM's AsyncLLM as a generator: ids in, ids out, and no detokenizing of its own."""

import asyncio
import hashlib
import logging
from dataclasses import replace
from typing import Any

from vllm.inputs import tokens_input

from tokenwire.errors import InvalidRequestError
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.chat.job import Job, Routing
from tokenwire_server.engines.base import Abort, AdapterHost, Colocation, Outbox
from tokenwire_server.engines.vllm import connectors, obstacles, patches
from tokenwire_server.engines.vllm.conversions import (
    failure_of,
    sampling_params,
    step_of,
    translate_error,
)
from tokenwire_server.engines.vllm.core import Launch, VllmCore
from tokenwire_server.engines.vllm.images import VllmImages
from tokenwire_server.engines.vllm.weights.adapters import VllmAdapters, lora_request
from tokenwire_server.engines.vllm.weights.updates import VllmWeights, weight_obstacles
from tokenwire_server.images.base import ImageProcessor
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.adapters import AdapterChecker
from tokenwire_server.weights.updates import UpdateChecker

log = logging.getLogger(__name__)


class VllmEngine(VllmCore):
    def __init__(
        self,
        launch: Launch,
        updates: UpdateChecker,
        adapter_checker: AdapterChecker | None = None,
        missing: Missing | None = None,
    ) -> None:
        """`missing` has the capabilities that the caller already knows the engine to lack."""
        config, missing = launch.config, missing or {}
        if config.lora_config and (why := obstacles.to_adapters(config)):
            raise StartupError(f"Adapters cannot be served: {why}.")
        super().__init__(launch)
        patches.remember_eos_id(self._llm)
        patches.skip_id_check_of_long_prompts(self._llm)
        self.takes_packed_ids = patches.pack_prompts_faster()
        patches.skip_grammar_check()
        patches.put_new_calls_first(self._llm)
        self._shortcut = patches.Shortcut.of(self._llm, config)
        limit = config.model_config.max_logprobs
        self.max_logprobs: int = limit if limit >= 0 else self.vocab_size
        self.batch_size: int = (
            config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        )
        if why := missing.get(Capability.STRUCTURED_OUTPUT) or obstacles.to_grammars(
            config, self._llm.renderer.tokenizer
        ):
            self.missing[Capability.STRUCTURED_OUTPUT] = why
        self.image_processor: ImageProcessor | None
        self.image_processor = self._images = VllmImages.of(self._llm.renderer)
        self.weights = VllmWeights(self._llm, updates, takes_images=bool(self._images))
        self.colocation: Colocation | None = self.weights
        self.missing |= weight_obstacles(config, updates)
        self.adapters: AdapterHost | None = None
        if config.lora_config and adapter_checker:
            self.adapters = VllmAdapters(self._llm, config, adapter_checker)
        else:
            self.missing[Capability.ADAPTERS] = "vLLM was started without --enable-lora or --lora"
        self.keys_of_a_decode = connectors.keys_of_a_decode(config)
        self._salts_adapters = connectors.hides_adapter_loads(config)
        self._records_masks = config.model_config.return_sampling_mask
        for capability, flag, is_given in (
            (Capability.KV_TRANSFER, "--kv-transfer-config", config.kv_transfer_config),
            (Capability.SAMPLING_MASK, "--return-sampling-mask", self._records_masks),
            (
                Capability.ROUTED_EXPERTS,
                "--enable-return-routed-experts",
                config.aux_output_config.enable_return_routed_experts,
            ),
        ):
            if not is_given:
                self.missing[capability] = f"vLLM was started without {flag}"
        self.missing |= missing

    def decline_transfer(self, params: dict[str, Any], routing: Routing) -> None:
        async def notify() -> None:
            try:
                await self._llm.notify_kv_transfer_request_rejected(
                    self._new_request_id(), params, data_parallel_rank=rank
                )
            except Exception as error:
                log.warning("A prefill server was not told to free its blocks: %s", error)

        rank = routing.rank if (routing.rank or 0) < self.facts.data_parallel_size else None
        self._spawn(notify())

    async def start(self, job: Job, outbox: Outbox) -> Abort:
        if self._records_masks and not (job.sampling.temperature and job.sampling.top_k):
            field = "sampling.top_k" if job.sampling.temperature else "sampling.temperature"
            problem = "must be above 0, as vLLM was started with --return-sampling-mask"
            raise InvalidRequestError(problem, field=field)
        if self._salts_adapters and job.adapter:
            load = f"{job.adapter.folder.name}\0{job.cache_salt}"
            job = replace(job, cache_salt=hashlib.sha256(load.encode()).hexdigest())
        request_id = self._new_request_id()
        if job.kv_transfer:  # Some connectors read their peers' addresses from a router's id.
            request_id += f"-{job.routing.request_id}"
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

    async def _submit(self, request_id: str, job: Job) -> Any:
        images = self._images if job.prompt.spans else None
        try:
            if images:
                prompt = await images.prompt_of(job)
            else:
                prompt = tokens_input(job.prompt.ids, cache_salt=job.cache_salt or None)
            return await self._llm.add_request(
                request_id,
                prompt,
                sampling_params(job.sampling, job.kv_transfer),
                lora_request=lora_request(job.adapter) if job.adapter else None,
                priority=job.priority,
                data_parallel_rank=job.routing.rank,
                session_id=job.routing.session_id,
            )
        except BaseException:
            if images:
                images.forget(job)
            raise

    async def _relay(self, request_id: str, collector: Any, job: Job, outbox: Outbox) -> None:
        """Moves a request's outputs from vLLM's collector to the outbox, until the last."""
        needs_only_ids = job.sampling.logprobs is None and not job.sampling.returns_experts
        shortcut = self._shortcut if needs_only_ids else None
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
                if shortcut and delta.token_ids:
                    shortcut.outboxes[collector.request_id] = outbox
        except Exception as error:
            outbox.put(translate_error(error))
            self._abort(request_id)  # If the error is ours, vLLM still runs the request.
        finally:
            if shortcut:
                shortcut.outboxes.pop(collector.request_id, None)
