"""The setups in which vLLM would give a wrong result or hang, with no error of its own.

Each function takes vLLM's configuration, and returns the reason to refuse or an empty string.
"""

from typing import Any

from tokenwire_server.engines.vllm.releases import release

# vLLM's other loaders have no way to read a folder's tensors a second time.
_RELOADING_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral")
_SAFE_FOR_RELOADS = ("Nixl", "MoRIIO", "OffloadingConnector", "SimpleCPUOffloadConnector")


def to_grammars(config: Any, tokenizer: Any) -> str:
    """vLLM builds a grammar's masks from its own tokenizer, and can do so only for two kinds."""
    from transformers import PreTrainedTokenizerFast

    if (backend := config.structured_outputs_config.backend) != "guidance":
        return f"vLLM was started with the {backend} backend, not guidance"
    is_mistrals, rows = hasattr(tokenizer, "is_tekken"), config.model_config.get_vocab_size()
    if is_mistrals and not tokenizer.is_tekken:
        return "vLLM has no grammars for SentencePiece files"
    if not is_mistrals and not isinstance(tokenizer, PreTrainedTokenizerFast):
        return "vLLM has grammars only for a tokenizer.json or a tekken.json"
    ids = len(tokenizer)
    if release() >= (0, 35) and (ids != rows if is_mistrals else ids > rows):
        return (
            f"the tokenizer has {ids} ids and the model {rows}, and from 0.35 on vLLM has no "
            "grammars for such a pair"
        )
    return ""


def to_pausing(config: Any) -> str:
    if _is_data_parallel_moe(config) and config.parallel_config.local_engines_only:
        return (
            "with hybrid or external load balancing, a mixture of experts has ranks on other "
            "servers, and vLLM would wait for those to pause too"
        )
    return ""


def to_new_weights(config: Any) -> str:
    """For an update from a folder and for a transfer alike."""
    if config.parallel_config.enable_eplb:
        return "with --enable-eplb, vLLM would write each expert to the place that it has left"
    if config.lora_config and _is_data_parallel_moe(config) and release() < (0, 35):
        return "before 0.35, vLLM would then give each data-parallel rank other adapter slots"
    for connector, _ in _connectors(config):
        if not _can_reset(connector):
            return (
                f"the KV connector {connector.__name__} has no way to empty its cache, so prompts "
                "would go on using what the old weights computed"
            )
    return to_pausing(config)


def to_reloading(config: Any) -> str:
    if (loader := config.load_config.load_format) not in _RELOADING_FORMATS:
        return f"vLLM cannot reload with --load-format {loader}"
    return ""


def to_adapters(config: Any) -> str:
    """Needed before 0.36. Later releases refuse these setups themselves."""
    if config.parallel_config.enable_eplb:
        return "with --enable-eplb, an adapter would stay behind when its expert moves"
    if _is_data_parallel_moe(config) and config.parallel_config.local_engines_only:
        return (
            "with hybrid or external load balancing, each server of a mixture of experts would "
            "put them in other slots"
        )
    return ""


def needs_equal_adapter_slots(config: Any) -> bool:
    """Data-parallel experts exchange slot numbers, so no rank may reassign a slot by itself."""
    return _is_data_parallel_moe(config)


def shares_cache(config: Any) -> bool:
    """Whether other servers may read and write the store of a KV connector."""
    return not all(_is_private(*each) for each in _connectors(config))


def hides_adapter_loads(config: Any) -> bool:
    """Whether a KV connector may keep prefixes by keys that two loads of one adapter share.

    vLLM's own hashes tell the loads apart by their folders, but some connectors make their own.
    """
    return not all(each.__name__.startswith(_SAFE_FOR_RELOADS) for each, _ in _connectors(config))


def keys_of_a_decode(config: Any) -> tuple[str, ...]:
    """NIXL reads these in vLLM's scheduler, so a request that lacks one would end the engine."""
    if not any(each.__name__ == "NixlPullConnector" for each, _ in _connectors(config)):
        return ()
    names = "block_ids", "engine_id", "request_id", "host", "port"
    return tuple(f"remote_{name}" for name in names)


def _is_data_parallel_moe(config: Any) -> bool:
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)


def _connectors(config: Any) -> list[tuple[type, Any]]:
    """The class and the settings of each KV connector, also of those inside a MultiConnector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if not ((settings := config.kv_transfer_config) and settings.kv_connector):
        return []
    connector = KVConnectorFactory.get_connector_class(settings)
    if not hasattr(connector, "_get_connector_classes_and_configs"):
        return [(connector, settings)]
    inner = connector._get_connector_classes_and_configs(config)
    return [each for _, inner_config in inner for each in _connectors(inner_config)]


def _can_reset(connector: Any) -> bool:
    """The base class's method does nothing, and vLLM counts that as success."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return connector.reset_cache is not KVConnectorBase_V1.reset_cache


def _is_private(connector: type, settings: Any) -> bool:
    extra = settings.kv_connector_extra_config
    if connector.__name__ == "OffloadingConnector":
        return bool(extra.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec")
    is_simple = connector.__name__ == "SimpleCPUOffloadConnector"
    return is_simple and extra.get("kv_offload_backend", "cpu") == "cpu"
