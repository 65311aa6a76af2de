"""Which folders pass for new weights of the served model."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tests.support import files
from tests.support.adapters import adapter_folder, adapter_weights, base_model
from tokenwire import InvalidRequestError
from tokenwire_server.checkpoint import resolve
from tokenwire_server.weights.updates import UpdateChecker

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def check():
    return UpdateChecker(resolve(str(base_model()))).check


def tensors():
    return load_file(base_model() / "model.safetensors")


def folder(weights, **more):
    return files.new_folder({"model.safetensors": save(weights), **more})


def shards():
    rest = tensors()
    return {
        "model-1-of-2.safetensors": save({NORM: rest.pop(NORM)}),
        "model-2-of-2.safetensors": save(rest),
    }


def config(**changes):
    return {"config.json": json.loads((base_model() / "config.json").read_text()) | changes}


@pytest.mark.parametrize(
    "make",
    [
        lambda: folder({name: array.astype("f2") for name, array in tensors().items()}, **config()),
        lambda: folder(tensors() | {"model.rotary_emb.inv_freq": np.zeros(4, "f4")}),
        lambda: files.new_folder(shards()),
    ],
)
def test_the_same_tensors_pass_however_they_are_saved(check, make):
    assert check(str(path := make())).folder == path


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: "org/not-a-folder", "is not a folder"),
        (files.new_folder, "has no model.safetensors"),
        (lambda: adapter_folder(adapter_weights(1)), "It lacks"),
        (lambda: folder({k: v for k, v in tensors().items() if k != NORM}), f"lacks 1 .*{NORM}"),
        (lambda: folder(tensors() | {"v_head.weight": np.zeros(1)}), "has not: v_head.weight"),
        (lambda: folder(tensors() | {NORM: np.zeros(3, "f4")}), rf"{NORM} has the shape \(3,\)"),
        (lambda: folder(tensors() | {NORM: tensors()[NORM].astype("i1")}), "has the type I8"),
        (lambda: folder(tensors(), **config(num_attention_heads=64)), "num_attention_heads is 64"),
        (lambda: files.new_folder({"model.safetensors": save(tensors())[:-9]}), "of its .* bytes"),
        (lambda: files.new_folder(dict([shards().popitem()])), "model-1-of-2.safetensors"),
        (lambda: folder(tensors(), **shards()), "Keep one set of weights"),
    ],
)
def test_any_other_is_refused_with_the_cause(check, make, problem):
    with pytest.raises(InvalidRequestError, match=f"^path: .*{problem}"):
        check(str(make()))


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.1.eh_proj.weight"])
def test_layers_for_drafting_may_be_missing_unless_the_draft_is_reloaded(name):
    released = folder(tensors() | {name: np.zeros(1, "f4")}, **config())
    check = UpdateChecker(resolve(str(released))).check
    assert check(str(base_model())).folder == base_model()
    assert check(str(released), reloads_draft=True).folder == released
    with pytest.raises(InvalidRequestError, match=f"lacks {name}, and the engine reloads its"):
        check(str(base_model()), reloads_draft=True)


def test_a_vision_layer_past_the_text_models_last_is_not_for_drafting():
    name = "model.vision_tower.encoder.layers.5.fc1.weight"
    released = folder(tensors() | {name: np.zeros(1, "f4")}, **config())
    with pytest.raises(InvalidRequestError, match=f"lacks 1 of the model's tensors: {name}"):
        UpdateChecker(resolve(str(released))).check(str(base_model()))
