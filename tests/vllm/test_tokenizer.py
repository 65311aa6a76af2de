"""The `vllm` tokenizer backend, against vLLM's own tokenizer."""

import pytest
from vllm.tokenizers import get_tokenizer

from harness.processes import SMOLLM2
from tests.support import files
from tests.support.backends import Backend
from tests.support.examples import PAY, TOOL_ROUND, user
from tests.support.prompts import prompt_ids
from tests.support.server import load
from tests.tokenizers.test_contract import *  # noqa: F403 (the contract, with this file's `backend`)
from tests.tokenizers.test_contract import whole
from tokenwire_server.tokenizers.vllm import VllmTokenizer


@pytest.fixture(scope="module", params=["hf", "mistral"])
def backend(request):
    folder = files.hub_files(SMOLLM2) if request.param == "hf" else files.tiny_mistral()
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
