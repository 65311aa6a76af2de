"""Other weights for the tiny chat model, and what transformers generates with them."""

from functools import cache

import numpy as np
from safetensors.numpy import load_file, save

from tests.support import files
from tests.support.adapters import base_model

PROMPT = list(range(300, 600))  # Longer than the blocks in which vLLM caches prefixes.
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}


@cache
def trained(seed):
    draw = np.random.RandomState(seed).standard_normal
    tensors = sorted(load_file(base_model() / "model.safetensors").items())
    moved = {name: (old + draw(old.shape) / 10).astype("f4") for name, old in tensors}
    return files.new_folder(
        {"config.json": base_model() / "config.json", "model.safetensors": save(moved)}
    )


def greedy(folder, prompt, count):
    import torch
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(folder)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return ids[0, len(prompt) :].tolist()
