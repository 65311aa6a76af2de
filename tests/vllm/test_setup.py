"""What we tell vLLM, as judged by vLLM's own config."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from vllm import envs
from vllm.transformers_utils.config import get_config

from harness import hub
from harness.processes import SMOLLM2
from tests.support import checkpoints, files
from tokenwire_server.app.loading.sources import ModelSources, find_sources
from tokenwire_server.app.loading.vllm_setup import VllmSetup, read_engine_flags
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint import resolve
from tokenwire_server.checkpoint.views import is_view
from tokenwire_server.engines.vllm.launch.arguments import engine_arguments, parse_flags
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


def sharded(params, **more):
    content = {
        f"consolidated-0000{n}-of-00002.safetensors": checkpoints.no_weights() for n in (1, 2)
    }
    content |= {"params.json": params, "tekken.json": files.MISTRAL_DATA / "tekken_240911.json"}
    return resolve(str(files.new_folder(content | more)))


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
    assert setup.tokenizer.is_tekken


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
        (["--max-model-l=9"], "Write --max-model-len in full"),
        (["-cc.mode"], "-cc.mode needs a value"),
        (["--no-such-flag"], "unrecognized arguments: --no-such-flag"),
        (["--enforce-eager", "yes"], "'yes' is not the value of any flag"),
    ],
)
def test_a_flag_that_is_ours_or_unknown_stops_start_up(flags, problem):
    with pytest.raises(StartupError, match=problem):
        read_engine_flags(flags)


def setup_for(model, flags=None, **settings):
    settings = ServeSettings(model=str(model), **settings)
    return VllmSetup(settings, find_sources(settings, None, weights=True), flags or {})


def test_vllm_and_we_take_the_length_from_config_json_if_params_lack_it():
    found = sharded(
        DENSE, **{"config.json": {"model_type": "mistral", "max_position_embeddings": 999}}
    )
    assert setup_for(found.original).model_config.max_model_len == found.context_length == 999


def test_a_hub_model_keeps_its_name_which_every_node_can_resolve():
    values = setup_for(SMOLLM2).values
    assert (values["model"], values["revision"]) == (SMOLLM2, files.hub_files(SMOLLM2).name)
    assert "tokenizer" not in values


def test_repaired_files_get_the_same_lasting_folder_at_each_start(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    envs.disable_envs_cache()
    folder = sharded(json.dumps(STATED).encode("utf-8-sig")).original
    (name,) = {setup_for(folder).values["model"] for _ in range(2)}
    assert Path(name).is_relative_to(tmp_path)
    assert not any(is_view(entry.resolve().parent) for entry in Path(name).iterdir())
    assert setup_for(folder).model_config.max_model_len == 131072
    (folder / "params.json").write_text(json.dumps(STATED | {"dim": 4096}), "utf-8-sig")
    assert setup_for(folder).values["model"] != name


def test_a_dual_folder_is_read_by_vllm_in_the_format_that_was_chosen(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    envs.disable_envs_cache()
    other = {path.name: path for path in files.hub_files(SMOLLM2).glob("*.json")}
    folder = sharded(STATED, **other, **{"model.safetensors": checkpoints.no_weights()}).original
    for format, architecture in (("auto", "Mistral"), ("huggingface", "Llama")):
        setup = setup_for(folder, checkpoint_format=format)
        assert setup.model_config.architectures == [f"{architecture}ForCausalLM"]
        assert hasattr(setup.tokenizer, "is_tekken") is (format == "auto")


def test_the_environments_programs_are_found_without_activating_it():
    code = "from tokenwire_server.engines.vllm.launch.arguments import has_device; has_device()\n"
    code += "import subprocess; subprocess.run(['ninja', '--version'], check=True)"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "PATH": "/none"}, check=True)


@pytest.mark.parametrize("trusted", [True, False])
def test_vllm_loads_a_tokenizer_with_its_own_code_only_if_that_is_trusted(trusted):
    """A parser borrowed from vLLM, such as Kimi's, needs it."""
    folder = checkpoints.tiny_llama(64, files.kimi_files("", 1000))
    values = setup_for(folder, {"trust_remote_code": trusted}).values
    assert values["skip_tokenizer_init"] is not trusted


def test_the_engine_gets_no_reasoning_parser_by_the_back_door():
    flags = read_engine_flags(["--structured-outputs-config.reasoning_parser", "qwen3"])
    arguments = engine_arguments({"model": SMOLLM2, "revision": hub.commit_of(SMOLLM2), **flags})
    assert arguments.structured_outputs_config.reasoning_parser == ""
