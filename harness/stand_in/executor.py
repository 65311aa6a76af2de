"""What vLLM's engine core calls in place of its GPU workers."""

import os
import subprocess
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes

from harness.stand_in.model import PagedModel
from harness.stand_in.sampling import sample, scored
from harness.stand_in.weights import WeightCalls

_CACHED_TOKENS = 1 << 15
# These concern only a GPU's memory, kernels or streams.
_WITHOUT_EFFECT = {
    *("set_kv_cache_layout", "disable_extensible_kv_cache", "update_max_model_len"),
    *("synchronize_device", "reset_mm_cache", "reset_encoder_cache", "execute_dummy_batch"),
    *("supports_draft_weight_updates", "probe_forward", "shutdown"),
}


class StandInExecutor(Executor):  # type: ignore[misc]
    def _init_executor(self) -> None:
        self._worker = _Worker(self.vllm_config)

    def collective_rpc(
        self,
        method: str,
        timeout: float | None = None,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> list[Any]:
        if method in _WITHOUT_EFFECT:
            return [None]
        return [getattr(self._worker, method)(*args, **kwargs or {})]

    def execute_model(self, scheduler_output: Any, non_block: bool = False) -> Any:
        return _returned(self._worker.execute_model(scheduler_output), non_block)

    def sample_tokens(self, grammar_output: Any, non_block: bool = False) -> Any:
        return _returned(self._worker.sample_tokens(grammar_output), non_block)

    def check_health(self) -> None:
        pass

    @classmethod
    def supports_async_scheduling(cls) -> bool:
        return True


def _returned(result: Any, as_future: bool) -> Any:
    future: Future[Any] = Future()
    future.set_result(result)
    return future if as_future else result


@dataclass
class _Request:
    ids: list[int]
    """The prompt's, and those sampled since."""
    prompt_length: int
    blocks: list[int]
    params: Any
    adapter: Any
    prompt_logits: list[torch.Tensor] = field(default_factory=list)


class _Worker(WeightCalls):
    def __init__(self, config: Any) -> None:
        super().__init__(config, PagedModel(config.model_config, config.cache_config.block_size))
        self._requests: dict[str, _Request] = {}
        self._logits: dict[str, torch.Tensor | None] = {}  # None: the prompt is not yet read.
        self._compiled: set[str] = set()
        spec = AttentionSpec(
            config.cache_config.block_size, num_kv_heads=1, head_size=8, dtype=torch.float32
        )
        self._layer = KVCacheLayerConfig(FullAttentionManager.config(), spec)

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        """One layer stands for all, as they would share their blocks."""
        return {"model.layers.0.attn": self._layer}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def extensible_kv_cache_unsupported_reason(self) -> str:
        return "there is no GPU"

    def determine_available_memory(self) -> int:
        spec, tokens = self._layer.spec, _CACHED_TOKENS + self.config.model_config.max_model_len
        return int(tokens // spec.block_size * spec.page_size_bytes)

    def initialize_from_config(self, caches: list[Any]) -> None:
        self.model.allocate(caches[0].num_blocks)

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(0, 0)

    def execute_model(self, step: Any) -> Any:
        for request_id in step.finished_req_ids:
            self._requests.pop(request_id, None)
        starts = self._take_requests(step)
        if not starts:
            return EMPTY_MODEL_RUNNER_OUTPUT
        self.require_awake("weights", "kv_cache")
        self._compile_kernels(self._requests[request_id] for request_id in starts)
        for source, target in step.kv_cache_block_copies or ():
            self.model.copy_block(source, target)
        self._logits = {
            request_id: self._forward(self._requests[request_id], starts[request_id], count)
            for request_id, count in step.num_scheduled_tokens.items()
        }
        return None

    def sample_tokens(self, grammars: Any) -> Any:
        masks = {}
        if grammars:
            rows = grammars.structured_output_request_ids
            masks = dict(zip(rows, grammars.grammar_bitmask, strict=True))
        output = ModelRunnerOutput(list(self._logits))
        for request_id, logits in self._logits.items():
            request = self._requests[request_id]
            if logits is None:
                output.sampled_token_ids.append([])
                continue
            generated = len(request.ids) - request.prompt_length
            if request.params.prompt_logprobs is not None and not generated:
                output.prompt_logprobs_dict[request_id] = scored(
                    torch.cat(request.prompt_logits)[:-1],
                    request.ids[1:],
                    request.params.prompt_logprobs,
                )
            request.ids.append(sample(logits, request.params, generated, masks.get(request_id)))
            output.sampled_token_ids.append(request.ids[-1:])
        output.logprobs = self._logprobs()
        return output

    def _compile_kernels(self, requests: Iterable[_Request]) -> None:
        """The first step stands still, and the first with logprobs waits for a busy program."""
        if not (seconds := float(os.environ.get("STAND_IN_COMPILE_SECONDS", 0))):
            return
        if not self._compiled:
            self._compiled.add("model")
            time.sleep(seconds)
        if "logprobs" not in self._compiled and any(each.params.logprobs for each in requests):
            self._compiled.add("logprobs")
            with suppress(subprocess.TimeoutExpired):
                subprocess.run(["sh", "-c", "while :; do :; done"], timeout=seconds)

    def _take_requests(self, step: Any) -> dict[str, int]:
        """Returns how many ids of each scheduled request the cache already has."""
        starts = {}
        for new in step.scheduled_new_reqs:  # A request that was preempted comes as a new one.
            self._requests[new.req_id] = _Request(
                list(new.prefill_token_ids),
                new.prompt_len,
                list(new.block_ids[0]),
                new.sampling_params,
                new.lora_request,
            )
            starts[new.req_id] = new.num_computed_tokens
        known = step.scheduled_cached_reqs
        for request_id, blocks, start in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            self._requests[request_id].blocks += blocks[0] if blocks else ()
            starts[request_id] = start
        return starts

    def _forward(self, request: _Request, start: int, count: int) -> torch.Tensor | None:
        adapter = self.adapter_for(request.adapter)
        logits = self.model.forward(request.ids[start:][:count], start, request.blocks, adapter)
        if request.params.prompt_logprobs is not None and start < request.prompt_length:
            request.prompt_logits.append(logits)
        return logits[-1] if start + count == len(request.ids) else None

    def _logprobs(self) -> Any:
        """A row for every request of the step, as wide as the widest that was asked for."""
        requests = [self._requests[request_id] for request_id in self._logits]
        widths = [each.params.logprobs for each in requests if each.params.logprobs is not None]
        if not widths:
            return None
        unread = torch.zeros(self.config.model_config.get_vocab_size())
        logits = torch.stack([unread if row is None else row for row in self._logits.values()])
        return scored(logits, [request.ids[-1] for request in requests], max(widths)).tolists()
