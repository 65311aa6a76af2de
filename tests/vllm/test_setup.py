"""What we tell vLLM, as judged by vLLM's own config."""

import numpy as np
import pytest
from safetensors.numpy import save
from vllm.transformers_utils.config import get_config

from tests.support import files
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.app.sources import ModelSources
from tokenwire_server.app.vllm_setup import VllmSetup
from tokenwire_server.checkpoint import resolve
from tokenwire_server.engines.vllm.arguments import parse_flags
from tokenwire_server.startup import StartupError

LARGE_3 = {
    "dim": 7168, "n_layers": 61, "head_dim": 192, "hidden_dim": 16384, "n_heads": 128,
    "n_kv_heads": 128, "norm_eps": 1e-5, "vocab_size": 131072, "rope_theta": 10000.0,
    "max_position_embeddings": 294912, "q_lora_rank": 1536, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
    "moe": {
        "num_experts": 128, "num_experts_per_tok": 4, "num_shared_experts": 1,
        "expert_hidden_dim": 4096, "first_k_dense_replace": 3, "route_every_n": 1,
        "routed_scale": 1.0, "num_expert_groups": 1, "num_expert_groups_per_tok": 1,
    },
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    "yarn": {
        "alpha": 1, "beta": 32, "factor": 36, "apply_scale": False,
        "original_max_position_embeddings": 8192,
    },
}  # fmt: skip
DENSE = {
    "dim": 5120, "n_layers": 40, "head_dim": 128, "hidden_dim": 32768, "n_heads": 32,
    "n_kv_heads": 8, "norm_eps": 1e-5, "vocab_size": 131072, "rope_theta": 1e9,
}  # fmt: skip
VISION = {
    "hidden_size": 1024, "num_channels": 3, "image_size": 1540, "max_image_size": 1540,
    "patch_size": 14, "rope_theta": 10000.0, "intermediate_size": 4096, "num_hidden_layers": 24,
    "num_attention_heads": 16, "image_token_id": 10, "spatial_merge_size": 2,
    "mm_projector_id": "patch_merge", "add_pre_mm_projector_layer_norm": True,
}  # fmt: skip
STATED = DENSE | {"max_position_embeddings": 131072}


def sharded(params):
    shard = save({"w": np.zeros(1, np.float16)})
    content = {f"consolidated-0000{n}-of-00002.safetensors": shard for n in (1, 2)}
    content |= {"params.json": params, "tekken.json": files.MISTRAL_DATA / "tekken_240911.json"}
    return resolve(str(files.new_folder(content)))


@pytest.mark.parametrize(
    ("params", "architecture", "context"),
    [
        (LARGE_3, "MistralLarge3ForCausalLM", 294912),
        (
            STATED | {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}},
            "MistralForCausalLM",
            131072,
        ),
        (DENSE | {"max_seq_len": 200_000}, "MistralForCausalLM", 200_000),
    ],
    ids=["mixture of experts", "quantised", "max_seq_len"],
)
def test_vllm_accepts_mistral_params_and_agrees_on_the_context(params, architecture, context):
    found = sharded(params)
    setup = VllmSetup(
        ServeSettings(model="test"), ModelSources(found, found.folder, "mistral", ""), {}
    )
    config = setup.model_config
    assert config.architectures == [architecture]
    assert config.max_model_len == found.context_length == context
    assert config.config_format == config.tokenizer_mode == setup.values["load_format"] == "mistral"


def test_vllm_reads_params_with_a_vision_encoder():
    """Short of the whole ModelConfig, which imports the model's code and so torchvision."""
    found = sharded(STATED | {"vision_encoder": VISION})
    config = get_config(str(found.folder), trust_remote_code=False, config_format="mistral")
    assert config.architectures == ["PixtralForConditionalGeneration"]
    assert config.get_text_config().max_position_embeddings == found.context_length == 131072


def test_engine_flags_pass_through_and_nothing_else_is_set():
    flags = ["--tensor-parallel-size", "2", "-pp", "2", "--no-enable-prefix-caching"]
    assert parse_flags(flags) == {
        "tensor_parallel_size": 2,
        "pipeline_parallel_size": 2,
        "enable_prefix_caching": False,
    }


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        (["--dtype", "auto"], "Use --dtype, before the `--`"),
        (["--max_model_len=9"], "Use --max-model-len"),
        (["--load-format", "mistral"], "Use --checkpoint-format"),
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
    ],
)
def test_a_flag_that_is_ours_or_unknown_stops_start_up(flags, problem):
    with pytest.raises(StartupError, match=problem):
        parse_flags(flags)
