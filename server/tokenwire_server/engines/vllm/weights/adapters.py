"""LoRA adapters in vLLM."""

import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.v1.engine.exceptions import EngineDeadError

from tokenwire.errors import InvalidRequestError, UnavailableError, UnsupportedError
from tokenwire_server.chat.job import Adapter
from tokenwire_server.engines.vllm.obstacles import needs_equal_adapter_slots
from tokenwire_server.engines.vllm.releases import needs_empty_lora_slot, release
from tokenwire_server.startup import StartupError, one_line
from tokenwire_server.weights.adapters import AdapterChecker, AdapterFiles, AdapterSupport

_EXPERTS = "a mixture of experts with data parallelism"


def lora_request(adapter: Adapter) -> Any:
    """Routers look for the public name in metrics and KV events.

    vLLM keeps weights by the id and prefixes by the folder too, which are both new for each load.
    Before 0.36 it takes two loads of one name in a batch for the same, so those need two names.
    """
    name = adapter.name
    if adapter.shares_name and release() < (0, 36):
        name += f"@{adapter.number}"
    return LoRARequest(
        name, adapter.number, str(adapter.folder), is_3d_lora_weight=adapter.stacks_experts
    )


class VllmAdapters:
    def __init__(self, llm: Any, config: Any, checker: AdapterChecker) -> None:
        self._llm = llm
        self._checker = checker
        lora = config.lora_config
        self._support = AdapterSupport(
            max_rank=lora.max_lora_rank,
            patterns=hasattr(PEFTHelper, "get_rank_and_scaling"),
            embeddings=getattr(lora, "enable_embedding_modules", True),
            vision=lora.enable_tower_connector_lora,
            targets=lora.target_modules,
            latent_attention=release() >= (0, 35),
            keys_as_values=release() >= (0, 34),
            text_names=release() >= (0, 33),
        )
        self._count = 0
        self._capacity, self._limited_by, self.removal_obstacle = 0, "", ""
        if needs_equal_adapter_slots(config):
            self._capacity, self._limited_by = lora.max_loras, _EXPERTS
            if release() >= (0, 36):
                self.removal_obstacle = f"on {_EXPERTS}, vLLM keeps an adapter until it stops"
        if needs_empty_lora_slot():
            self._capacity, self._limited_by = lora.max_loras - 1, "this CPU build of vLLM"

    def stage(self, name: str, number: int, source: str) -> Adapter:
        """vLLM reads an adapter again once it has left its memory, and dies if it cannot."""
        folder = _new_folder()
        try:
            files = AdapterFiles.find(source)
            self._checker.check(files, self._support)
            # A trainer may have written to the file in between.
            self._checker.check(copy := files.copied_to(folder), self._support)
            return Adapter(name, number, folder, copy.stacks_experts)
        except BaseException as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, StartupError | OSError):
                raise InvalidRequestError(str(error), field="path") from None
            raise

    async def add(self, adapter: Adapter) -> None:
        if self._limited_by and self._count >= self._capacity:
            advice = "" if self.removal_obstacle else "unload one, or "
            raise UnsupportedError(
                f"{self._limited_by} is right only with {self._capacity} adapters at most, "
                f"counting those that are being replaced; {advice}raise --max-loras"
            )
        self._count += 1
        try:
            await self._llm.add_lora(lora_request(adapter))
        except EngineDeadError:
            raise UnavailableError("the engine has died") from None
        except Exception as error:
            self._count -= 1
            with suppress(Exception):  # Some of the workers may have taken it.
                await self._llm.remove_lora(adapter.number)
            raise InvalidRequestError(f"vLLM refuses it: {one_line(error)}", field="path") from None

    async def remove(self, adapter: Adapter) -> None:
        with suppress(EngineDeadError):
            await self._llm.remove_lora(adapter.number)
        self._count -= 1


def _new_folder() -> Path:
    """In vLLM's cache if that is writable, because several nodes can share it."""
    root = Path(envs.VLLM_CACHE_ROOT) / "tokenwire"
    try:
        root.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="adapter-", dir=root))
    except OSError:
        return Path(tempfile.mkdtemp(prefix="tokenwire-adapter-"))
