"""Tiny models of real architectures, as transformers builds and saves them."""

from functools import cache

from tests.support import files

_COMMON = {
    "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "head_dim": 32, "vocab_size": 100,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_SETTINGS = {
    "llama": {},
    "gemma3_text": {"tie_word_embeddings": True},
    "gemma4_text": {
        "attention_k_eq_v": True, "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0, "num_global_key_value_heads": 1, "global_head_dim": 32,
    },
    "gemma4_text:shared": {
        "num_hidden_layers": 4, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 0,
        "layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32,
    },
    "qwen3_moe": {"num_experts": 4, **_EXPERTS},
    "mixtral": {"num_local_experts": 4},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
        "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 32, **_EXPERTS,
    },
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "moe"], "num_hidden_layers": 3, "n_groups": 1,
        "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 24, "mamba_num_heads": 4,
        "mamba_head_dim": 32, **_EXPERTS,
    },
}  # fmt: skip
_VISION = {
    "qwen3_5": {"depth": 3, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2},
    "gemma3": {
        "num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 32,
        "num_attention_heads": 2,
    },
}  # fmt: skip
KINDS = [*_SETTINGS, *_VISION]


@cache
def saved(kind):
    """A folder with the config and the weights."""
    import transformers

    if kind in _VISION:
        text = _COMMON | {"layer_types": ["full_attention"] * 2}
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=_VISION[kind]
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model_type = kind.partition(":")[0]
        config = transformers.AutoConfig.for_model(model_type, **_COMMON | _SETTINGS[kind])
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder := files.new_folder())
    return folder


def as_a_trainer_loads(kind, whole=True):
    """Without `whole`, a vision model is loaded as AutoModelForCausalLM gives it."""
    import transformers

    if whole and kind in _VISION:
        return transformers.AutoModelForImageTextToText.from_pretrained(saved(kind))
    return transformers.AutoModelForCausalLM.from_pretrained(saved(kind))
