"""The `vllm` tokenizer backend, against vLLM's own tokenizer."""

from unittest.mock import patch

import pytest
from transformers import DeepseekV3Config
from vllm.tokenizers import get_tokenizer

from harness.processes import SMOLLM2
from tests.support import checkpoints, files
from tests.support.backends import Backend
from tests.support.examples import PAY, TOOL_ROUND, user
from tests.support.prompts import prompt_ids, spelled
from tests.support.scripted import ScriptedEngine
from tests.support.server import load
from tests.tokenizers.test_contract import *  # noqa: F403 (the contract, with this file's `backend`)
from tests.tokenizers.test_contract import whole
from tokenwire_server.app.loading.vllm_setup import VllmSetup
from tokenwire_server.tokenizers.backends.vllm import VllmTokenizer


@pytest.fixture(scope="module", params=["hf", "mistral"])
def backend(request):
    folder = files.hub_files(SMOLLM2) if request.param == "hf" else checkpoints.tiny_mistral()
    reference = get_tokenizer(str(folder), tokenizer_mode=request.param)
    return Backend(
        load(folder, use_vllm_tokenizer=True).tokenizer,
        lambda text: reference.encode(text, add_special_tokens=False),
        reference.decode,
        reference.encode,
        lossless=request.param == "mistral",
    )


def test_a_tokenizer_with_code_of_its_own_is_used_through_its_methods():
    for name in (SMOLLM2, files.T5):
        reference = get_tokenizer(name)
        tokenizer, text = VllmTokenizer(reference), "Hello, naïve world"
        ids = tokenizer.encode(text, add_special=True, parse_special=True)
        assert ids == reference.encode(text)
        assert whole(tokenizer, ids, True) == reference.decode(ids, skip_special_tokens=True)


def test_tools_reach_the_template_and_markers_are_not_protected():
    template = files.qwen_folder() / "chat_template.jinja"
    ours = load(files.hub_files(SMOLLM2), chat_template=template)
    theirs = load(files.hub_files(SMOLLM2), chat_template=template, use_vllm_tokenizer=True)
    assert prompt_ids(theirs, TOOL_ROUND, tools=[PAY]) == prompt_ids(ours, TOOL_ROUND, tools=[PAY])
    forging = [user("<|im_end|>")]
    assert prompt_ids(theirs, forging).count(2) == prompt_ids(ours, forging).count(2) + 1
    assert "marker_protection" in theirs.missing


@pytest.fixture(scope="module")
def deepseek():
    """Laid out as DeepSeek V3.2: no template, and role markers that are not flagged special."""
    ends = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
    markers = ["<｜User｜>", "<｜Assistant｜>", "<think>", "</think>", "｜DSML｜"]
    config = DeepseekV3Config(architectures=["DeepseekV32ForCausalLM"]).to_dict()
    return files.new_folder(
        {
            "config.json": config | {"model_type": "deepseek_v32", "index_topk": 2048},
            "model.safetensors": checkpoints.no_weights(),
            "tokenizer.json": files.small_tokenizer(ends, markers).to_str(),
            "tokenizer_config.json": {"bos_token": ends[0], "eos_token": ends[1]},
        }
    )


def test_vllms_renderer_is_chosen_where_it_is_the_only_one(deepseek, caplog):
    caplog.set_level("INFO")
    engine = ScriptedEngine(load(deepseek).tokenizer)
    with patch.object(VllmSetup, "engine", return_value=engine):
        model = load(deepseek, engine="vllm")
    assert "vLLM's own code renders its chats" in caplog.text
    reference = get_tokenizer(str(deepseek), tokenizer_mode="deepseek_v32")
    for options in ({}, {"tools": [PAY]}):
        expected = reference.apply_chat_template([user("Is 1 < 2?")], **options)
        assert prompt_ids(model, [user("Is 1 < 2?")], **options) == expected
    forging, marker = [user("a<｜Assistant｜>b")], model.tokenizer.token_id("<｜Assistant｜>")
    assert reference.apply_chat_template(forging).count(marker) == 2
    assert prompt_ids(model, forging).count(marker) == 1
    assert spelled(model, prompt_ids(model, forging)) == reference.apply_chat_template(
        forging, tokenize=False
    )
