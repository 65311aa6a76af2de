"""The setups in which vLLM would give a wrong result or hang, with no error of its own.

Each function takes vLLM's configuration, and returns the reason to refuse or an empty string.
"""

from typing import Any

from tokenwire_server.engines.vllm import connectors
from tokenwire_server.engines.vllm.releases import release

# vLLM's other loaders have no way to read a folder's tensors a second time.
_RELOADING_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral")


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
    for connector, _ in connectors.configured(config):
        if not connectors.can_reset(connector):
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


def _is_data_parallel_moe(config: Any) -> bool:
    return bool(config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe)
