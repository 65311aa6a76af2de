"""What the KV connectors in vLLM's configuration can do, and what they need."""

from typing import Any

_SAFE_FOR_RELOADS = ("Nixl", "MoRIIO", "OffloadingConnector", "SimpleCPUOffloadConnector")


def shares_cache(config: Any) -> bool:
    """Whether other servers may read and write the store of a KV connector."""
    return not all(_is_private(*each) for each in configured(config))


def hides_adapter_loads(config: Any) -> bool:
    """Whether a KV connector may keep prefixes by keys that two loads of one adapter share.

    vLLM's own hashes tell the loads apart by their folders, but some connectors make their own.
    """
    return not all(each.__name__.startswith(_SAFE_FOR_RELOADS) for each, _ in configured(config))


def keys_of_a_decode(config: Any) -> tuple[str, ...]:
    """NIXL reads these in vLLM's scheduler, so a request that lacks one would end the engine."""
    if not any(each.__name__ == "NixlPullConnector" for each, _ in configured(config)):
        return ()
    names = "block_ids", "engine_id", "request_id", "host", "port"
    return tuple(f"remote_{name}" for name in names)


def configured(config: Any) -> list[tuple[type, Any]]:
    """The class and the settings of each KV connector, also of those inside a MultiConnector."""
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if not ((settings := config.kv_transfer_config) and settings.kv_connector):
        return []
    connector = KVConnectorFactory.get_connector_class(settings)
    if not hasattr(connector, "_get_connector_classes_and_configs"):
        return [(connector, settings)]
    inner = connector._get_connector_classes_and_configs(config)
    return [each for _, inner_config in inner for each in configured(inner_config)]


def can_reset(connector: Any) -> bool:
    """The base class's method does nothing, and vLLM counts that as success."""
    from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

    return connector.reset_cache is not KVConnectorBase_V1.reset_cache


def _is_private(connector: type, settings: Any) -> bool:
    extra = settings.kv_connector_extra_config
    if connector.__name__ == "OffloadingConnector":
        return bool(extra.get("spec_name", "CPUOffloadingSpec") == "CPUOffloadingSpec")
    is_simple = connector.__name__ == "SimpleCPUOffloadConnector"
    return is_simple and extra.get("kv_offload_backend", "cpu") == "cpu"
