"""The setups that vLLM would get wrong are refused, as judged on its own configuration."""

import asyncio
import json
from functools import cache
from unittest.mock import AsyncMock, patch

import numpy as np
import pytest
from safetensors.numpy import save
from transformers import DeepseekV3Config, Qwen3MoeConfig
from vllm.lora.dp_manager import create_dp_lora_manager

from tests.support import files
from tests.support.adapters import adapter_folder, adapter_weights, base_model
from tests.support.commands import parsed
from tokenwire import InvalidRequestError, UnsupportedError
from tokenwire_server.app.loading.sources import find_sources
from tokenwire_server.app.loading.vllm_setup import VllmSetup, read_engine_flags
from tokenwire_server.engines.vllm import connectors, obstacles
from tokenwire_server.engines.vllm.launch.arguments import engine_arguments, engine_config
from tokenwire_server.engines.vllm.launch.front_ends import default_workers
from tokenwire_server.engines.vllm.weights.adapters import VllmAdapters, lora_request
from tokenwire_server.engines.vllm.weights.updates import reloads_draft, weight_obstacles
from tokenwire_server.weights.adapters import AdapterChecker
from tokenwire_server.weights.updates import UpdateChecker

TRAINING = ("--enable-sleep-mode", "--weight-transfer-config", '{"backend": "nccl"}')
NEW_WEIGHTS = {"update_weights", "transfer_weights"}
HYBRID = ("-dp", 4, "-dpl", 2, "--data-parallel-hybrid-lb")
EXTERNAL = ("-dp", 2, "--data-parallel-rank", 0)
Q_PROJ, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts"


@cache
def mixture(kind=Qwen3MoeConfig):
    name = kind.__name__.replace("Config", "ForCausalLM")
    config = kind(architectures=[name], dtype="bfloat16", hidden_size=64).to_dict()
    modules = (Q_PROJ, f"{EXPERTS}.0.up_proj")
    weights = save({f"{module}.weight": np.zeros((64, 64), "f4") for module in modules})
    content = {path.name: path for path in files.qwen_folder().iterdir()}
    return files.new_folder(content | {"config.json": config, "model.safetensors": weights})


def setup_of(model, *flags):
    settings, line = parsed(model, *flags)
    sources = find_sources(settings, None, weights=True)
    return VllmSetup(settings, sources, read_engine_flags(line.engine_flags)), sources.checkpoint


def configured(model, *flags):
    setup, checkpoint = setup_of(model, *flags)
    return engine_config(engine_arguments(setup.values)), checkpoint


def refused(model, *flags):
    config, checkpoint = configured(model, *TRAINING, *flags)
    return weight_obstacles(config, UpdateChecker(checkpoint))


def connector(name, **extra):
    return {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}


def test_ordinary_parallel_setups_are_refused_nothing():
    assert refused(mixture(), "-dp", 2, "-tp", 4, "--enable-expert-parallel") == {}
    assert refused(base_model(), *HYBRID) == {}


def test_no_new_weights_while_experts_move():
    why = refused(mixture(), "-dp", 2, "--enable-expert-parallel", "--enable-eplb")
    assert why.keys() == NEW_WEIGHTS
    assert all("--enable-eplb" in reason for reason in why.values())


@pytest.mark.parametrize("balancing", [HYBRID, EXTERNAL])
def test_no_pause_that_would_wait_for_other_servers(balancing):
    why = refused(mixture(), *balancing)
    assert why.keys() == {*NEW_WEIGHTS, "pause", "sleep"}
    assert all("other servers" in reason for reason in why.values())


OFFLOADING = connector("OffloadingConnector", cpu_bytes_to_use=1 << 28)
WITHOUT_RESET = connector("LMCacheConnectorV1")


@pytest.mark.parametrize(
    ("settings", "has_reset", "is_shared"),
    [
        (OFFLOADING, True, False),
        (connector("MooncakeStoreConnector"), True, True),
        (WITHOUT_RESET, False, True),
        (connector("MultiConnector", connectors=[OFFLOADING]), True, False),
        (connector("MultiConnector", connectors=[OFFLOADING, WITHOUT_RESET]), False, True),
    ],
)
def test_no_new_weights_beside_a_cache_that_cannot_be_emptied(settings, has_reset, is_shared):
    config, _ = configured(base_model(), "--kv-transfer-config", json.dumps(settings))
    why = obstacles.to_new_weights(config)
    assert why == "" if has_reset else "LMCacheConnectorV1 has no way to empty" in why
    assert connectors.shares_cache(config) is is_shared


def test_no_transfer_whose_tensors_cannot_be_counted():
    why = refused(base_model(), "--weight-transfer-config", '{"backend": "sharded_rdt"}')
    assert list(why) == ["transfer_weights"]
    assert "sharded_rdt" in why["transfer_weights"]


@pytest.mark.parametrize(
    ("given", "kept"),
    [([], ["draft.*"]), (["*.table"], ["*.table", "draft.*"]), (["draft.a"], ["draft.a"])],
)
def test_a_draft_keeps_its_weights_through_a_deep_sleep(given, kept):
    draft = {"method": "draft_model", "model": str(base_model()), "num_speculative_tokens": 2}
    flags = ["--enable-sleep-mode", "--speculative-config", json.dumps(draft)]
    flags += ["--sleep-preserve-parameter-names", *given] * bool(given)
    assert configured(base_model(), *flags)[0].model_config.sleep_preserve_parameter_names == kept


@pytest.mark.parametrize(("method", "is_reloaded"), [("mtp", True), ("ngram", False)])
def test_only_a_draft_that_is_stored_with_the_model_is_reloaded(method, is_reloaded):
    draft = json.dumps({"method": method, "num_speculative_tokens": 1})
    config, _ = configured(mixture(DeepseekV3Config), "--speculative-config", draft)
    assert reloads_draft(config) is is_reloaded


def attention_adapter():
    return adapter_folder({k: v for k, v in adapter_weights(1).items() if Q_PROJ in k})


def adapters_of(*flags):
    """Our adapters, on vLLM's own manager of them. The ranks behind that take everything."""
    config, checkpoint = configured(mixture(), *flags)
    manager = create_dp_lora_manager(config, ranks := AsyncMock())
    return VllmAdapters(manager, config, AdapterChecker(checkpoint)), ranks


def load(adapters, number, folder=None):
    adapter = adapters.stage("name", number, str(folder or attention_adapter()))
    asyncio.run(adapters.add(adapter))
    return adapter


@pytest.fixture(autouse=True)
def copies_go_to(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


def test_ranks_that_step_together_take_no_more_adapters_than_slots():
    adapters, ranks = adapters_of("-dp", 2, "--enable-lora", "--max-loras", 2)
    assert "keeps an adapter until it stops" in adapters.removal_obstacle
    ranks.add_lora_async.side_effect = [OSError("no memory"), True, True]
    with pytest.raises(InvalidRequestError, match="no memory"):
        load(adapters, 1)
    for number in (2, 3):
        load(adapters, number)
    with pytest.raises(UnsupportedError, match=r"data parallelism .* 2 adapters at most"):
        load(adapters, 4)


def test_there_each_of_many_adapters_gets_a_slot():
    flags = [f"--lora=name{number}={attention_adapter()}" for number in range(10)]
    assert configured(mixture(), "-dp", 2, *flags)[0].lora_config.max_loras == 11
    assert configured(mixture(), *flags)[0].lora_config.max_loras == 8


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(("-dp", 2, "--enable-expert-parallel", "--enable-eplb"), "--enable-eplb"), (HYBRID, "slots")],
)
def test_we_refuse_the_adapters_that_only_the_newest_release_refuses_itself(flags, cause):
    with patch("vllm.config.lora.LoRAConfig.verify_with_parallel_config"):
        config, _ = configured(mixture(), "--enable-lora", *flags)
    assert cause in obstacles.to_adapters(config)


def test_stacked_experts_are_announced_to_vllm():
    shapes = {"base_layer.lora_A": (32, 64), "base_layer.lora_B": (48, 32)}
    shapes |= {"lora_A": (32, 24), "lora_B": (64, 32)}
    stacked = {
        f"base_model.model.{EXPERTS}.{k}.weight": np.zeros(v, "f4") for k, v in shapes.items()
    }
    assert configured(mixture(), "--enable-lora")[0].lora_config.enable_mixed_moe_lora_format
    adapters, _ = adapters_of("--enable-lora")
    assert lora_request(load(adapters, 1, adapter_folder(stacked))).is_3d_lora_weight
    assert not lora_request(load(adapters, 2)).is_3d_lora_weight


def test_kimis_vision_tower_is_not_loaded_for_images_that_are_not_served():
    config = {"model_type": "kimi_k25", "vision_config": {"patch_size": 14}}
    content = {path.name: path for path in base_model().iterdir()}
    setup, _ = setup_of(files.new_folder(content | {"config.json": config}))
    assert setup.values["language_model_only"]
    assert "vision_chunk" in setup._image_obstacle


@pytest.mark.parametrize(
    ("flags", "workers"),
    [
        ((), 1),
        (("-dp", 4), 4),
        (("--data_parallel_size=3",), 3),
        (HYBRID, 2),
        (EXTERNAL, 1),
        (("-dp", 2, "--enable-elastic-ep"), 1),
    ],
)
def test_as_many_workers_start_as_under_vllm_serve(flags, workers):
    assert default_workers(parsed("model", *flags)[1].engine_flags) == workers
