"""Tiny checkpoints with seeded random weights."""

from functools import cache

import numpy as np

from tests.support.files import MISTRAL_DATA, TEKKEN, new_folder

_DIM, _HIDDEN, _LAYERS, _VOCABULARY = 128, 256, 2, 131072
_PARAMS = {
    "dim": _DIM, "hidden_dim": _HIDDEN, "n_heads": 4, "n_kv_heads": 2, "head_dim": 32,
    "n_layers": _LAYERS, "vocab_size": _VOCABULARY, "norm_eps": 1e-5, "rope_theta": 1e6,
}  # fmt: skip
VISION_ENCODER = {
    "hidden_size": 64, "intermediate_size": _HIDDEN, "num_hidden_layers": _LAYERS,
    "num_attention_heads": 2, "rope_theta": 1e4, "num_channels": 3, "image_size": 1024,
    "patch_size": 16, "image_token_id": 10, "image_break_token_id": 12, "image_end_token_id": 13,
}  # fmt: skip
TEKKEN_WITH_IMAGES = MISTRAL_DATA / "tekken_240911.json"


class _MistralWeights(dict):
    """The recordings in tests/data were made on these very numbers, so keep the draws' order."""

    def __init__(self):
        self._draw = np.random.RandomState(7).standard_normal
        self["tok_embeddings.weight"] = self.matrix(_VOCABULARY, _DIM, 8)
        self["output.weight"] = self.matrix(_VOCABULARY, _DIM, 4)
        self["norm.weight"] = self.norm(_DIM)
        self.add_layers("", _DIM, 64)

    def matrix(self, rows, columns, gain=1.0):
        return (self._draw((rows, columns)) * gain / columns**0.5).astype(np.float32)

    def norm(self, dim):
        return (1 + 0.1 * self._draw(dim)).astype(np.float32)

    def add_layers(self, prefix, dim, kv_dim):
        for layer in range(_LAYERS):
            block = {
                "attention_norm": self.norm(dim),
                "attention.wq": self.matrix(dim, dim, 1.5),
                "attention.wk": self.matrix(kv_dim, dim, 1.5),
                "attention.wv": self.matrix(kv_dim, dim),
                "attention.wo": self.matrix(dim, dim),
                "ffn_norm": self.norm(dim),
                "feed_forward.w1": self.matrix(_HIDDEN, dim),
                "feed_forward.w2": self.matrix(dim, _HIDDEN),
                "feed_forward.w3": self.matrix(_HIDDEN, dim),
            }
            self.update({f"{prefix}layers.{layer}.{k}.weight": v for k, v in block.items()})

    def save(self, tokenizer, **params):
        from safetensors.numpy import save_file

        folder = new_folder({"params.json": _PARAMS | params, "tekken.json": tokenizer})
        save_file(self, folder / "consolidated.safetensors")
        return folder


@cache
def tiny_mistral():
    """A Mistral-format checkpoint with the real tekken tokenizer.

    Its answers are nonsense, but they change if a tensor's name or rotary layout is mishandled.
    """
    return _MistralWeights().save(TEKKEN, max_position_embeddings=2048)


@cache
def tiny_pixtral():
    """The same with a vision tower. Its answers change with the image."""
    weights, dim = _MistralWeights(), VISION_ENCODER["hidden_size"]
    weights["vision_encoder.patch_conv.weight"] = weights.matrix(dim, 3 * 16 * 16).reshape(
        -1, 3, 16, 16
    )
    weights["vision_encoder.ln_pre.weight"] = weights.norm(dim)
    weights.add_layers("vision_encoder.transformer.", dim, dim)
    weights["vision_language_adapter.w_in.weight"] = weights.matrix(_DIM, dim)
    weights["vision_language_adapter.w_out.weight"] = weights.matrix(_DIM, _DIM)
    for name in ("w_in", "w_out"):
        weights[f"vision_language_adapter.{name}.bias"] = weights.norm(_DIM) - 1
    return weights.save(
        TEKKEN_WITH_IMAGES, max_position_embeddings=8192, vision_encoder=VISION_ENCODER
    )


def no_weights():
    """A valid weights file, for what reads only a model's configuration."""
    from safetensors.numpy import save

    return save({"w": np.zeros(1, np.float16)})


def tiny_llama(vocab_size, content, **settings):
    """A Hugging Face checkpoint with seeded random weights, and these files beside them."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=vocab_size, num_hidden_layers=1, **shape, **settings)
    LlamaForCausalLM(config).save_pretrained(folder := new_folder(content))
    return folder
