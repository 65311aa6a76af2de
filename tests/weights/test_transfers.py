"""Which transfers are whole. A trainer sends its named parameters, as vLLM's ModuleSource does."""

from fnmatch import fnmatch
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tests.support import files
from tests.support.architectures import KINDS, as_a_trainer_loads, saved
from tokenwire_server.checkpoint import resolve
from tokenwire_server.engines.vllm.weights.transfers import ReceivedTensors, obstacle
from tokenwire_server.weights.updates import UpdateChecker


def parameters(kind, whole=True):
    model = as_a_trainer_loads(kind, whole)
    return {name: list(tensor.shape) for name, tensor in model.named_parameters()}


def step(shapes):
    return {"names": list(shapes), "shapes": list(shapes.values())}


def receiver(kind, backend="nccl", stages=1, preserved=(), takes_images=True, folder=None):
    config = SimpleNamespace(
        model_config=SimpleNamespace(sleep_preserve_parameter_names=preserved),
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=stages, enable_expert_parallel=False
        ),
        weight_transfer_config=SimpleNamespace(backend=backend),
    )
    return ReceivedTensors(config, UpdateChecker(resolve(str(folder or saved(kind)))), takes_images)


def problem(received, *steps, were_discarded=False):
    received.begin()
    for each in steps:
        received.add(each)
    return received.problem(were_discarded)


def without(shapes, name):
    return {key: shape for key, shape in shapes.items() if key != name}


@pytest.mark.parametrize("kind", KINDS)
def test_all_parameters_pass_and_none_can_be_left_out(kind):
    received, shapes = receiver(kind), parameters(kind)
    assert problem(received, *(step({name: shape}) for name, shape in shapes.items())) == ""
    assert [name for name in shapes if not problem(received, step(without(shapes, name)))] == []


def test_a_tensor_that_came_twice_or_in_another_shape_replaces_no_other():
    received, shapes = receiver("llama"), parameters("llama")
    rest = step(without(shapes, "model.norm.weight"))
    assert problem(received, rest, rest).endswith("1 of the model's tensors: norm.weight")
    assert "norm.weight has the shape (65,)" in problem(
        received, rest, step({"model.norm.weight": [65]})
    )


def test_a_tied_head_is_no_substitute_for_the_embeddings():
    received, shapes = receiver("gemma3_text"), parameters("gemma3_text")
    shapes["lm_head.weight"] = shapes[table := "model.embed_tokens.weight"]
    assert problem(received, step(shapes)) == ""
    assert "embed_tokens" in problem(received, step(without(shapes, table)))


def test_a_tower_may_stay_away_only_if_it_is_not_loaded_or_is_frozen():
    text = step(parameters("qwen3_5", whole=False))
    assert "visual" in problem(receiver("qwen3_5"), text)
    assert problem(receiver("qwen3_5", takes_images=False), text) == ""
    assert problem(receiver("qwen3_5", preserved=["visual.*"]), text) == ""


@pytest.mark.parametrize(
    ("kind", "part", "whole"),
    [
        ("llama", "*.k_proj.weight", "*.self_attn.*"),
        ("llama", "*.up_proj.*", "*.mlp.*"),
        ("qwen3_moe", "*.down_proj*", "*.experts.*"),
    ],
)
def test_a_part_of_a_tensor_that_vllm_joins_cannot_be_frozen(kind, part, whole):
    def outcome(pattern):
        sent = {
            name: shape for name, shape in parameters(kind).items() if not fnmatch(name, pattern)
        }
        return problem(receiver(kind, preserved=[pattern]), step(sent))

    assert outcome(part) != ""
    assert outcome(whole) == ""


def test_keys_and_values_that_a_layer_takes_from_another_are_not_asked_for():
    stored = load_file(saved(kind := "gemma4_text:shared") / "model.safetensors")
    stored["model.layers.3.self_attn.k_proj.weight"] = np.zeros((64, 64), "f4")
    config = saved(kind) / "config.json"
    folder = files.new_folder({"config.json": config, "model.safetensors": save(stored)})
    assert problem(receiver(kind, folder=folder), step(parameters(kind))) == ""
    assert UpdateChecker(resolve(str(folder))).check(str(saved(kind))).folder == saved(kind)


@pytest.mark.parametrize(("backend", "is_served"), [("nccl", False), ("sparse_nccl", True)])
def test_only_patches_can_go_to_a_model_from_pickled_files(backend, is_served):
    content = {"config.json": saved("llama") / "config.json", "pytorch_model.bin": b""}
    checker = UpdateChecker(resolve(str(files.new_folder(content))))
    config = SimpleNamespace(weight_transfer_config=SimpleNamespace(backend=backend))
    assert (obstacle(config, checker) == "") == is_served


def test_discarded_weights_need_their_routing_biases_too():
    sent = step(parameters("deepseek_v3"))
    assert "e_score_correction_bias" in problem(receiver("deepseek_v3"), sent, were_discarded=True)
    preserving = receiver("deepseek_v3", preserved=["*.e_score_correction_bias"])
    assert problem(preserving, sent, were_discarded=True) == ""


def test_only_nccl_repeats_names_and_only_for_the_same_trainer():
    whole, nameless = step(parameters("llama")), step({})
    nccl, ipc = receiver("llama"), receiver("llama", "ipc")
    assert [problem(nccl, whole), problem(nccl, nameless), problem(ipc, whole)] == [""] * 3
    assert "lacks" in problem(nccl, nameless | {"src": 1})
    assert "lacks" in problem(ipc, nameless)
    nccl.forget_trainer()
    assert "lacks" in problem(nccl, nameless)


def test_each_rank_needs_every_tensor_unless_ranks_hold_different_layers():
    shapes = list(parameters("llama").items())
    halves = [step(dict(shapes[:9])), step(dict(shapes[9:]))]
    assert "lacks" in problem(receiver("llama"), halves)
    assert problem(receiver("llama"), halves, halves[::-1]) == ""
    assert problem(receiver("llama", stages=2), halves) == ""
