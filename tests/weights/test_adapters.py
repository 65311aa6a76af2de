"""An adapter that would give wrong answers, or kill the engine, is refused with the cause."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save
from safetensors.torch import save as save_torch

from tests.support import checkpoints, files
from tests.support.adapters import adapter_folder, adapter_weights, base_model
from tests.support.commands import parsed
from tokenwire_server import checkpoint
from tokenwire_server.app.loading.checks import check_options
from tokenwire_server.app.serving.keys import admin_keys
from tokenwire_server.startup import StartupError
from tokenwire_server.weights.adapters import AdapterChecker, AdapterFiles, AdapterSupport

LIMITED = AdapterSupport(max_rank=16, patterns=False, embeddings=False, vision=False)


def check(folder, base=None, support=LIMITED):
    checker = AdapterChecker(checkpoint.resolve(str(base or base_model())))
    return checker.check(AdapterFiles.find(str(folder)), support)


def one(module="model.layers.0.self_attn.q_proj", down=(8, 64), up=(64, 8)):
    shapes = {"A": down, "B": up}
    return {
        f"base_model.model.{module}.lora_{k}.weight": np.zeros(s, "f4")
        for k, s in shapes.items()
        if s
    }


@pytest.mark.parametrize(
    ("weights", "settings", "cause"),
    [
        (one(down=(8, 32)), {}, "is 64 by 32, but the base model's is 64 by 64"),
        (one(up=(128, 8)), {}, "is 128 by 64"),
        (one(up=(64, 4)), {}, "do not multiply"),
        (one(up=None), {}, "only one of the two"),
        (one("model.layers.1.self_attn.q_proj"), {}, "does not have"),
        (one("model.layers.0.self_attn.c_attn"), {}, "does not have"),
        (one("lm_head", up=(4096, 8)), {}, "started without"),
        (one("model.visual.blocks.0.qkv"), {}, "--enable-tower-connector-lora"),
        ({"lm_head.weight": np.zeros(1)}, {}, "not one of LoRA's"),
        ({}, {}, "no weights"),
        (one("layers.0.self_attn.q_proj"), {}, "knows as model.layers.0"),
        (one("model.language_model.layers.0.self_attn.q_proj"), {}, "another class"),
        (one("base_model.model.model.layers.0.self_attn.q_proj"), {}, "another class"),
        (one("model.layers.0.mlp.experts.0.up_proj"), {}, "does not have"),
        (one(), {"r": 4}, "have rank 8, but"),
        (one(), {"r": "8"}, "whole number"),
        (one(down=(32, 64), up=(64, 32)), {"r": 32}, "--max-lora-rank is 16"),
        (one(), {"lora_alpha": None}, "lora_alpha"),
        (one(), {"lora_alpha": 0}, "has 0 as lora_alpha"),
        (one(), {"lora_alpha": float("nan")}, "has nan as lora_alpha"),
        (one(), {"alpha_pattern": {"q_proj": 0.0}}, "has 0.0 as lora_alpha or in alpha_pattern"),
        (one(), {"init_lora_weights": "pissa_niter_4"}, "changes the base model's weights"),
        (one(), {"peft_type": "IA3"}, "only LORA"),
        (one(), {"use_dora": True}, "use_dora"),
        (one(), {"bias": "all"}, "bias"),
        (one(), {"alpha_pattern": {"q_proj": 4}}, "alpha_pattern"),
    ],
)
def test_a_bad_adapter_is_refused(weights, settings, cause):
    with pytest.raises(StartupError, match=cause):
        check(adapter_folder(weights, **settings))


def test_the_operators_targets_and_an_adapted_head():
    head = adapter_folder(one("lm_head", up=(4096, 8)))
    assert check(head, support=AdapterSupport()) == 8
    with pytest.raises(StartupError, match="is 100 by 64"):
        check(adapter_folder(one("lm_head", up=(100, 8))), support=AdapterSupport())
    fused = AdapterSupport(targets=["qkv_proj"])
    assert check(adapter_folder(one()), support=fused) == 8
    with pytest.raises(StartupError, match="--lora-target-modules"):
        check(head, support=fused)


def saved_by_peft(base, target, change=None, dtypes=(), **options):
    """The tables pass through each of the dtypes, as they do when a trainer loads and casts."""
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaForCausalLM

    model = LlamaForCausalLM.from_pretrained(base)
    for dtype in dtypes:
        model.to(dtype)
    if change:
        change(getattr(model if target == "lm_head" else model.model, target).weight.data)
    config = LoraConfig(target_modules=[target])
    get_peft_model(model, config).save_pretrained(folder := files.new_folder(), **options)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_a_saved_table_must_be_the_base_models(target, monkeypatch):
    monkeypatch.setattr("tokenwire_server.weights.tables._VALUES_AT_ONCE", 64_000)

    def checked(change=None, dtypes=(), **options):
        folder = saved_by_peft(base_model(), target, change, dtypes, **options)
        return check(folder, support=AdapterSupport())

    for dtypes in ([], [torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]):
        assert checked(dtypes=dtypes) == 8
    assert checked(safe_serialization=False) == 8
    with pytest.raises(StartupError, match="differs from the base model's in row 0"):
        checked(lambda table: table.mul_(2), [torch.bfloat16], safe_serialization=False)
    with pytest.raises(StartupError, match="in row 4095"):
        checked(lambda table: table[-1].mul_(1.001))


def test_a_saved_head_is_compared_with_the_table_that_the_base_uses():
    def checked(table, base_tensors):
        saved = {"base_model.model.lm_head.base_layer.weight": table}
        content = {"config.json": base_model() / "config.json"}
        base = files.new_folder(content | {"model.safetensors": save_torch(base_tensors)})
        folder = adapter_folder(one("lm_head", up=(4096, 8)) | saved)
        return check(folder, base, AdapterSupport())

    table = load_file(base_model() / "model.safetensors")["lm_head.weight"]
    tied = {"model.embed_tokens.weight": torch.from_numpy(table).bfloat16()}
    assert checked(table, tied) == checked(table.astype("f2"), tied) == 8
    with pytest.raises(StartupError, match="in row 0"):
        checked(table.astype("f2") * 1.02, tied)
    with pytest.raises(StartupError, match=r"has the shape \(4095, 64\)"):
        checked(table[1:], tied)
    with pytest.raises(StartupError, match="no unquantized one"):
        checked(table, tied | {"lm_head.qweight": torch.zeros(8, 4096, dtype=torch.int32)})


def test_files_as_people_have_them(tmp_path):
    folder = adapter_folder(weights := adapter_weights(1))
    config, path = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config.write_bytes(config.read_text().encode("utf-8-sig"))
    assert check(folder) == 8
    AdapterFiles.find(str(folder)).copied_to(tmp_path)
    assert json.loads((tmp_path / config.name).read_text())["r"] == 8
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(StartupError, match="Download it again"):
        check(folder)
    path.unlink()
    with pytest.raises(StartupError, match=f"has no {path.name}"):
        check(folder)
    torch.save(
        {k: torch.from_numpy(array) for k, array in weights.items()}, path.with_suffix(".bin")
    )
    assert check(folder) == 8


def test_a_base_in_mistrals_format_is_compared_under_transformers_names():
    base, module = checkpoints.tiny_mistral(), "model.layers.1.self_attn.k_proj"
    assert check(adapter_folder(one(module, (8, 128), (64, 8))), base) == 8
    with pytest.raises(StartupError, match="the base model's is 64 by 128"):
        check(adapter_folder(one(module, (8, 128), (128, 8))), base)


def test_a_packed_base_is_compared_by_its_hidden_size():
    packed = {
        name.replace("proj.weight", "proj.qweight"): np.zeros((8, 64), "i4")
        for name in load_file(base_model() / "model.safetensors")
    }
    base = files.new_folder(
        {"config.json": base_model() / "config.json", "model.safetensors": save(packed)}
    )
    assert check(adapter_folder(adapter_weights(1)), base) == 8
    with pytest.raises(StartupError, match="another model"):
        check(adapter_folder(one(down=(8, 32))), base)


def test_vllms_spellings_name_the_same_adapters(tmp_path):
    (config := tmp_path / "a.yaml").write_text("lora-modules: [a=x, {name: b, path: y=z}]")
    for words in (
        ["--lora", "a=x", "--lora=b=y=z"],
        ["--lora-modules", "a=x", '{"name": "b", "path": "y=z", "base_model_name": "m"}'],
        ["--config", config],
    ):
        assert parsed("m", *words)[0].adapters == [("a", "x"), ("b", "y=z")]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--lora a", "takes NAME=PATH"),
        ("--lora =x", "1 to 256"),
        ("--lora m=x", "in use"),
        ("--lora a=x --lora a=y", "in use"),
        ("--lora a=x --engine torch", "--lora is for vLLM"),
    ],
)
def test_a_bad_flag_stops_start_up(words, cause):
    with pytest.raises(StartupError, match=cause):
        check_options(parsed("m", *words.split())[0], [])


def test_an_ordinary_key_cannot_be_the_admins():
    with pytest.raises(StartupError, match="one of its own"):
        admin_keys(parsed("m", "--admin-key", "k")[0], ["k"])
