"""Which transfers are whole. A trainer sends its named parameters, as vLLM's ModuleSource does."""

from types import SimpleNamespace

import pytest

from tests.support.architectures import KINDS, as_a_trainer_loads, saved
from tokenwire_server.checkpoint import resolve
from tokenwire_server.checkpoint.updates import UpdateChecker
from tokenwire_server.engines.vllm.transfers import ReceivedTensors


def parameters(kind, whole=True):
    model = as_a_trainer_loads(kind, whole)
    return {name: list(tensor.shape) for name, tensor in model.named_parameters()}


def step(shapes):
    return {"names": list(shapes), "shapes": list(shapes.values())}


def receiver(kind, backend="nccl", stages=1, preserved=(), takes_images=True):
    config = SimpleNamespace(
        model_config=SimpleNamespace(sleep_preserve_parameter_names=preserved),
        parallel_config=SimpleNamespace(
            pipeline_parallel_size=stages, enable_expert_parallel=False
        ),
        weight_transfer_config=SimpleNamespace(backend=backend),
    )
    return ReceivedTensors(config, UpdateChecker(resolve(str(saved(kind)))), takes_images)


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
