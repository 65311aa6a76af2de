"""Pausing vLLM, and changing its weights."""

import asyncio
from collections.abc import Sequence
from typing import Any

from tokenwire.errors import InternalError, UnsupportedError
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.checkpoint.updates import UpdateChecker
from tokenwire_server.engines.vllm.releases import needs_repacked_heads
from tokenwire_server.engines.vllm.worker import EXTENSION

# vLLM's other loaders have no way to read a folder's tensors a second time.
_RELOADING_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral")


class VllmWeights:
    """Both the WeightControl and the Colocation of an engine."""

    def __init__(self, llm: Any, checker: UpdateChecker) -> None:
        self._llm = llm
        self._checker = checker
        self.check = checker.check

    @property
    def missing(self) -> Missing:
        config, missing = self._llm.vllm_config, {}
        if (loader := config.load_config.load_format) not in _RELOADING_FORMATS:
            missing[Capability.UPDATE_WEIGHTS] = f"vLLM cannot reload with --load-format {loader}"
        elif needs_repacked_heads() and config.parallel_config.worker_extension_cls != EXTENSION:
            missing[Capability.UPDATE_WEIGHTS] = (
                "this CPU build of vLLM needs --admin-key for it, and no --worker-extension-cls"
            )
        elif self._checker.obstacle:
            missing[Capability.UPDATE_WEIGHTS] = self._checker.obstacle
        if not config.weight_transfer_config:
            missing[Capability.TRANSFER_WEIGHTS] = (
                "vLLM was started without --weight-transfer-config"
            )
        if not config.model_config.enable_sleep_mode:
            missing[Capability.SLEEP] = "vLLM was started without --enable-sleep-mode"
        return missing

    async def freeze(self, clear_caches: bool) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=clear_caches)

    async def catch_up(self) -> None:
        if self._llm.vllm_config.parallel_config._api_process_count > 1:
            await self._llm.is_paused()  # The answer comes after all that was sent to this worker.
            await asyncio.sleep(0.02)  # As in vLLM's own pause, its output task gets a turn.

    async def thaw(self) -> None:
        await self._llm.resume_generation()

    async def reset_prefix_cache(self) -> None:
        reset = self._llm.reset_prefix_cache
        if not await reset(reset_running_requests=True, reset_connector=True):
            raise InternalError("vLLM could not empty its prefix cache")

    async def load(self, weights: Checkpoint) -> None:
        await self._llm.collective_rpc(
            "reload_weights", kwargs={"weights_path": str(weights.folder)}
        )
        if needs_repacked_heads():
            await self._llm.collective_rpc("repack_heads")

    async def sleep(self, discard_weights: bool) -> None:
        await self._llm.sleep(level=2 if discard_weights else 1, mode="keep")

    async def wake(self, parts: Sequence[str]) -> None:
        await self._llm.wake_up(tags=list(parts))

    async def connect(self, init_info: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info=init_info))

    async def disconnect(self) -> None:
        if not hasattr(self._llm, "shutdown_weight_transfer_engine"):
            raise UnsupportedError("this release of vLLM cannot disconnect", field="disconnect")
        await self._llm.shutdown_weight_transfer_engine()

    async def start_transfer(self) -> None:
        await self._llm.start_weight_update()

    async def receive(self, update_info: Any) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.update_weights(WeightTransferUpdateRequest(update_info=update_info))

    async def finish_transfer(self) -> None:
        await self._llm.finish_weight_update()
