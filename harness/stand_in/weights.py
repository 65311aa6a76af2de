"""A worker's calls for adapters, updates and sleep. Like vLLM's, they trust their caller."""

import json
import os
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferUpdateInfo

from harness.stand_in.model import Adapter, PagedModel, load


class WeightCalls:
    def __init__(self, config: Any, model: PagedModel) -> None:
        self.config = config
        self.model = model
        self._adapters: dict[int, Adapter] = {}
        self._asleep: set[str] = set()
        self._trainers_file = Path()
        self._last_names: list[str] = []
        self._is_receiving = False

    def require_awake(self, *parts: str) -> None:
        if self._asleep.intersection(parts):
            print("The stand-in touched memory that sleep had given back", flush=True)
            os._exit(1)  # On a GPU, that ends the process too.

    def sleep(self, level: int) -> None:
        self._asleep = {"weights", "kv_cache"}
        for parameter in self.model.module.parameters() if level == 2 else ():
            parameter.zero_()

    def wake_up(self, tags: list[str] | None) -> None:
        self._asleep -= set(tags or self._asleep)

    def adapter_for(self, request: Any) -> Adapter:
        if not request:
            return {}
        if request.lora_int_id not in self._adapters:
            self.add_lora(request)
        return self._adapters[request.lora_int_id]

    def add_lora(self, request: Any) -> bool:
        self.require_awake("weights")
        folder = Path(request.lora_path)
        config = json.loads((folder / "adapter_config.json").read_text())
        tensors = load_file(folder / "adapter_model.safetensors")
        self._adapters[request.lora_int_id] = {
            name.removeprefix("base_model.model.").partition(".lora_A")[0]: (
                down,
                tensors[name.replace("lora_A", "lora_B")] * config["lora_alpha"] / config["r"],
            )
            for name, down in tensors.items()
            if "lora_A" in name
        }
        return True

    def remove_lora(self, number: int) -> bool:
        return self._adapters.pop(number, None) is not None

    def list_loras(self) -> set[int]:
        return set(self._adapters)

    def reload_weights(self, weights_path: str) -> None:
        self.require_awake("weights")
        module = self.model.module
        module.load_state_dict(load(weights_path, config=module.config).state_dict())

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """In place of NCCL's address, `file` names a safetensors file to take tensors from."""
        self._trainers_file, self._last_names = Path(init_info["file"]), []

    def start_weight_update(self) -> None:
        self._change_receiving(True)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.require_awake("weights")
        self._last_names = NCCLWeightTransferUpdateInfo(**update_info).names or self._last_names
        tensors = load_file(self._trainers_file)
        for name in self._last_names:
            self.model.module.get_parameter(name).copy_(tensors[name])

    def finish_weight_update(self) -> None:
        self.require_awake("weights")
        self._change_receiving(False)

    def has_incomplete_weight_update(self) -> bool:
        return self._is_receiving

    def _change_receiving(self, is_receiving: bool) -> None:
        if self._is_receiving == is_receiving:
            raise RuntimeError("an update must be started once, and then finished once")
        self._is_receiving = is_receiving
