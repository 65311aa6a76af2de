"""A tiny chat model, and random LoRA adapters for it in the files that PEFT writes."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file, save

from tests.support import checkpoints, files

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@cache
def base_model():
    content = {path.name: path for path in files.qwen_folder().iterdir()}
    return checkpoints.tiny_llama(4096, content, initializer_range=0.2, eos_token_id=None)


def adapter_weights(seed, rank=8):
    draw, weights = np.random.RandomState(seed).standard_normal, {}
    for name, matrix in sorted(load_file(base_model() / "model.safetensors").items()):
        if (module := name.removesuffix(".weight")).endswith(tuple(TARGETS)):
            for side, shape in (("A", (rank, matrix.shape[1])), ("B", (len(matrix), rank))):
                weights[f"base_model.model.{module}.lora_{side}.weight"] = (draw(shape) / 6).astype(
                    "f4"
                )
    return weights


def adapter_folder(weights, rank=8, **settings):
    """Alpha is not the rank, so the answers change if the scale is left out."""
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": TARGETS}
    config |= {"bias": "none", "modules_to_save": None, "rank_pattern": {}, **settings}
    return files.new_folder(
        {"adapter_config.json": config, "adapter_model.safetensors": save(weights)}
    )


def greedy_ids(weights, prompt, count):
    """What transformers generates with the adapter merged into the base model."""
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(base_model())
    for name in (key for key in weights if "lora_A" in key):
        product = 2 * weights[name.replace("lora_A", "lora_B")] @ weights[name]
        target = name.removeprefix("base_model.model.").replace("lora_A.", "")
        model.get_parameter(target).data += torch.from_numpy(product)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt) :].tolist()
