"""Checkpoints with random or no weights, in shapes that vLLM's GPU kernels take."""

import json
from functools import cache

from tests.support import checkpoints, files

_SHAPE = {
    "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64,
    "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 4096,
    "max_position_embeddings": 4096, "tie_word_embeddings": False,
    "bos_token_id": None, "eos_token_id": None, "pad_token_id": None,
}  # fmt: skip
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
KINDS = {
    "llama": {},
    "qwen3_moe": _EXPERTS,
    "qwen3_next": _EXPERTS | {
        "linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "shared_expert_intermediate_size": 256,
    },
}  # fmt: skip
# Mistral Large 3's attention, experts and scaling, in a model that is small otherwise.
_LARGE_3 = {
    "dim": 2048, "n_layers": 4, "head_dim": 192, "hidden_dim": 4096, "n_heads": 16,
    "n_kv_heads": 16, "norm_eps": 1e-5, "rope_theta": 1e4, "max_position_embeddings": 294912,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "tied_embeddings": False,
    "moe": {
        "num_experts": 8, "num_experts_per_tok": 4, "num_shared_experts": 1,
        "expert_hidden_dim": 1024, "first_k_dense_replace": 3, "route_every_n": 1,
        "routed_scale": 1.0, "num_expert_groups": 1, "num_expert_groups_per_tok": 1,
    },
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    "yarn": {
        "alpha": 1, "beta": 32, "factor": 36, "apply_scale": False,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
# Mistral Small 3.2, with 2 of its 40 layers and 2 of its tower's 24.
_SMALL_3_2 = {
    "dim": 5120, "n_layers": 2, "head_dim": 128, "hidden_dim": 32768, "n_heads": 32,
    "n_kv_heads": 8, "rope_theta": 1e9, "norm_eps": 1e-5, "max_position_embeddings": 131072,
    "vision_encoder": {
        "hidden_size": 1024, "num_channels": 3, "max_image_size": 1540, "image_size": 1540,
        "patch_size": 14, "rope_theta": 1e4, "intermediate_size": 4096, "num_hidden_layers": 2,
        "num_attention_heads": 16, "adapter_bias": False, "mm_projector_id": "patch_merge",
        "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True, "image_token_id": 10,
        "image_break_token_id": 12, "image_end_token_id": 13,
    },
}  # fmt: skip
MISTRALS = {"large 3": (_LARGE_3, 13), "small 3.2": (_SMALL_3_2, 11)}


@cache
def random_model(kind="llama", seed=0, template="qwen3", eos="<|im_end|>"):
    """Its greedy replies vary with the prompt, so equal replies mean something."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SHAPE | KINDS[kind]))
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and "conv" not in name:
            weight.data.normal_(0, 1 if "embed" in name else 1.5 / weight.shape[-1] ** 0.5)
    tokenizer = files.folder_for_template(files.trl_templates()[template], eos)
    folder = files.new_folder({path.name: path for path in tokenizer.iterdir()})
    # Without a class of its own, transformers would rebuild the tokenizer as the family's.
    config = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


@cache
def random_adapter():
    """A LoRA adapter for `random_model()`, as PEFT saves it."""
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=64, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(random_model()), config)
    model.save_pretrained(folder := files.new_folder())
    return folder


@cache
def mistral_without_weights(name):
    """For --load-format dummy."""
    params, version = MISTRALS[name]
    tekken = json.loads(files.tekken_file(version, "vision_encoder" in params).read_text())
    tekken["config"] |= {"default_vocab_size": 4096, "num_vocab_tokens": 3996}
    tekken["vocab"] = tekken["vocab"][:3996]
    return files.new_folder(
        {
            "params.json": params | {"vocab_size": 4096},
            "tekken.json": tekken,
            "consolidated.safetensors": checkpoints.no_weights(),
        }
    )
