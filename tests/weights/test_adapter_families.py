"""Adapters that PEFT itself saves, for the families whose names differ from their files'."""

from dataclasses import replace

import pytest
from peft import LoraConfig, get_peft_model

from tests.support import files
from tests.support.adapters import TARGETS
from tests.support.architectures import as_a_trainer_loads, saved
from tokenwire_server.checkpoint import resolve
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.adapters import AdapterChecker, AdapterFiles, AdapterSupport

NEWEST = AdapterSupport()
STACKED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def trained(kind, modules, parameters=None):
    config = LoraConfig(r=4, target_modules=modules, target_parameters=parameters)
    model = get_peft_model(as_a_trainer_loads(kind, whole=False), config)
    model.save_pretrained(folder := files.new_folder())
    return AdapterFiles.find(str(folder))


def check(kind, adapter, support=NEWEST):
    return AdapterChecker(resolve(str(saved(kind)))).check(adapter, support)


@pytest.mark.parametrize(
    ("kind", "modules", "parameters", "rank", "is_stacked"),
    [
        ("nemotron_h", ["q_proj", "in_proj"], None, 4, False),
        ("qwen3_5", TARGETS, None, 4, False),
        ("qwen3_moe", TARGETS, None, 8, True),  # PEFT doubles the rank of the joined projections.
        ("gpt_oss", ["q_proj"], STACKED, 4, True),
        ("mixtral", ["q_proj"], None, 4, False),
    ],
)
def test_an_adapter_that_vllm_applies_whole_passes(kind, modules, parameters, rank, is_stacked):
    adapter = trained(kind, modules, parameters)
    assert (check(kind, adapter), adapter.stacks_experts) == (rank, is_stacked)


@pytest.mark.parametrize(
    ("kind", "parameters", "cause"),
    [
        ("mixtral", STACKED, r"knows as layers\.0\.block_sparse_moe\.experts"),
        ("minimax_m2", STACKED, r"knows as layers\.0\.block_sparse_moe\.experts"),
        ("gpt_oss", STACKED[:1], "only one of gate_up_proj and down_proj"),
        ("nemotron_h", ["experts.up_proj", "experts.down_proj"], "not how the engine stacks"),
    ],
)
def test_experts_that_vllm_would_skip_or_misread_are_refused(kind, parameters, cause):
    with pytest.raises(StartupError, match=cause):
        check(kind, trained(kind, ["q_proj"], parameters))


@pytest.mark.parametrize(
    ("kind", "module", "ability", "cause"),
    [
        ("deepseek_v3", "kv_b_proj", "latent_attention", "kv_b_proj, .* only in part"),
        ("gemma4_text", "k_proj", "keys_as_values", r"layers\.1\..*k_proj, .* only in part"),
        ("qwen3_5", "q_proj", "text_names", "another class"),
    ],
)
def test_what_only_later_releases_apply_is_refused_on_earlier_ones(kind, module, ability, cause):
    adapter, earlier = trained(kind, [module]), replace(NEWEST, **{ability: False})
    assert check(kind, adapter) == 4
    with pytest.raises(StartupError, match=cause):
        check(kind, adapter, earlier)
    assert check("llama", trained("llama", TARGETS), earlier) == 4
