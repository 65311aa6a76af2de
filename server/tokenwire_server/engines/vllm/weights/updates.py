"""Pausing vLLM, and changing its weights."""

import asyncio
from collections.abc import Sequence
from typing import Any

from tokenwire.errors import UnsupportedError
from tokenwire_server.chat.capability import Capability, Missing
from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.engines.vllm import connectors, obstacles
from tokenwire_server.engines.vllm.releases import needs_repacked_heads, release
from tokenwire_server.engines.vllm.weights import transfers
from tokenwire_server.engines.vllm.weights.worker import EXTENSION
from tokenwire_server.weights.updates import UpdateChecker


def weight_obstacles(config: Any, checker: UpdateChecker) -> Missing:
    pausing, changing = obstacles.to_pausing(config), obstacles.to_new_weights(config)
    updating = changing or obstacles.to_reloading(config) or checker.obstacle
    if needs_repacked_heads() and config.parallel_config.worker_extension_cls != EXTENSION:
        updating = "this CPU build of vLLM needs --admin-key for it, and no --worker-extension-cls"
    sleeping = pausing
    if not config.model_config.enable_sleep_mode:
        sleeping = "vLLM was started without --enable-sleep-mode"
    reasons = {
        Capability.PAUSE: pausing,
        Capability.UPDATE_WEIGHTS: updating,
        Capability.TRANSFER_WEIGHTS: transfers.obstacle(config, checker) or changing,
        Capability.SLEEP: sleeping,
    }
    return {capability: why for capability, why in reasons.items() if why}


def reloads_draft(config: Any) -> bool:
    """From 0.36 on, a draft that is stored with the model is read from an update's folder too."""
    draft = config.speculative_config and config.speculative_config.draft_model_config
    is_stored_with_model = draft and draft is not config.model_config
    is_stored_with_model = is_stored_with_model and draft.model == config.model_config.model
    return bool(is_stored_with_model) and release() >= (0, 36)


class VllmWeights:
    """Both the WeightControl and the Colocation of an engine."""

    def __init__(self, llm: Any, checker: UpdateChecker, takes_images: bool) -> None:
        self._llm = llm
        self._checker = checker
        self._received = transfers.ReceivedTensors(llm.vllm_config, checker, takes_images)
        self._were_discarded = False
        self.shares_cache = connectors.shares_cache(llm.vllm_config)

    def check(self, path: str) -> Checkpoint:
        return self._checker.check(path, reloads_draft(self._llm.vllm_config))

    async def freeze(self, clear_caches: bool) -> None:
        await self._llm.pause_generation(mode="keep", clear_cache=clear_caches)

    async def catch_up(self) -> None:
        if self._llm.vllm_config.parallel_config._api_process_count > 1:
            await self._llm.is_paused()  # The answer comes after all that was sent to this worker.
        while not self._llm.engine_core.outputs_queue.empty():  # noqa: ASYNC110
            await asyncio.sleep(0.005)  # A busy front end may be many steps behind.
        await asyncio.sleep(0.02)  # As in vLLM's own pause, its output task gets a turn.

    async def thaw(self) -> None:
        await self._llm.resume_generation()

    async def reset_prefix_cache(self, running: bool, external: bool) -> bool:
        reset = self._llm.reset_prefix_cache
        return bool(await reset(reset_running_requests=running, reset_connector=external))

    async def load(self, weights: Checkpoint) -> None:
        await self._llm.collective_rpc(
            "reload_weights", kwargs={"weights_path": str(weights.folder)}
        )
        if needs_repacked_heads():
            await self._llm.collective_rpc("repack_heads")
        self._were_discarded = False

    async def sleep(self, discard_weights: bool) -> None:
        self._were_discarded |= discard_weights
        await self._llm.sleep(level=2 if discard_weights else 1, mode="keep")

    async def wake(self, parts: Sequence[str]) -> None:
        await self._llm.wake_up(tags=list(parts))

    async def connect(self, init_info: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        self._received.forget_trainer()
        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(init_info=init_info))

    async def disconnect(self) -> None:
        if not hasattr(self._llm, "shutdown_weight_transfer_engine"):
            raise UnsupportedError("this release of vLLM cannot disconnect", field="disconnect")
        await self._llm.shutdown_weight_transfer_engine()

    @property
    def transfers_patches(self) -> bool:
        return self._received.are_patches

    async def start_transfer(self) -> None:
        self._received.begin()
        await self._llm.start_weight_update()

    async def receive(self, update_info: Any) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.update_weights(WeightTransferUpdateRequest(update_info=update_info))
        self._received.add(update_info)

    def transfer_problem(self) -> str:
        return self._received.problem(self._were_discarded)

    async def finish_transfer(self) -> None:
        await self._llm.finish_weight_update()
        self._were_discarded = self._were_discarded and bool(self.transfer_problem())
