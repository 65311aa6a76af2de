"""What vLLM's configuration says that routers and trainers need to know."""

from dataclasses import asdict, replace
from typing import Any

import msgspec
import vllm

from tokenwire_server.engines.base import EngineFacts


def facts_of(llm: Any, config: Any) -> EngineFacts:
    model, parallel = config.model_config, config.parallel_config
    sources = {
        rank: {key: value for key, value in asdict(source).items() if not key.startswith("_")}
        for rank, source in llm.get_kv_event_sources().items()
    }
    facts = EngineFacts(
        version=vllm.__version__,
        dtype=str(model.dtype).removeprefix("torch."),
        logprobs_mode=model.logprobs_mode,
        world_size=parallel.world_size_across_dp,
        tensor_parallel_size=parallel.tensor_parallel_size,
        data_parallel_size=parallel.data_parallel_size,
        weight_transfer_backend=getattr(config.weight_transfer_config, "backend", ""),
        preserved_parameters=getattr(model, "sleep_preserve_parameter_names", None) or (),
        kv_event_sources=msgspec.json.encode(sources).decode(),
    )
    if not (lora := config.lora_config):
        return facts
    return replace(
        facts,
        max_loras=lora.max_loras,
        max_lora_rank=lora.max_lora_rank,
        max_cpu_loras=lora.max_cpu_loras,
    )
