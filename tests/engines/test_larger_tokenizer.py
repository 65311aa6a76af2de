"""Gemma's oddities: a tokenizer with one more id than its model, and suppressed tokens."""

import json

import pytest

from tests.support import checkpoints, files
from tests.support.commands import VLLM_BUILD, real_server
from tests.support.server import HI
from tokenwire import InvalidRequestError, UnsupportedError

SIZE = files.SMALL_VOCABULARY + 1


PROMPT = [5, 6, 7]
# More than vLLM makes room for by itself, and one that the model lacks.
SUPPRESSED = [*range(1000, SIZE - 1), SIZE + 50]


@pytest.fixture(scope="module")
def folder():
    content = {
        "tokenizer.json": files.small_tokenizer(["<eos>", "<image_soft_token>"]).to_str(),
        "tokenizer_config.json": {"eos_token": "<eos>"},
        "chat_template.jinja": "{{ messages[0].content }}",
    }
    folder = checkpoints.tiny_llama(SIZE, content, initializer_range=0.2)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": SUPPRESSED}))
    return folder


@pytest.fixture(scope="module")
def served(engine, folder):
    with real_server(engine, folder, "--max-model-len", "auto") as server:
        yield server


def test_suppressed_tokens_are_never_sampled(folder, llm):
    import torch
    from transformers import LlamaForCausalLM

    generate, prompt = LlamaForCausalLM.from_pretrained(folder).generate, torch.tensor([PROMPT])
    expected = generate(prompt, max_new_tokens=4)[0, 3:].tolist()
    assert expected != generate(prompt, max_new_tokens=4, suppress_tokens=[0])[0, 3:].tolist()
    options = {"max_tokens": 4, "return_token_ids": True, "ignore_eos": True}
    assert llm.complete(PROMPT, temperature=0, **options).token_ids == expected
    pushed = llm.complete(PROMPT, logit_bias={3999: 100}, allowed_token_ids=[9, 3999], **options)
    assert pushed.token_ids == [9] * 4
    with pytest.raises(InvalidRequestError, match=r"allowed_token_ids.*suppress_tokens"):
        llm.complete(PROMPT, allowed_token_ids=[3999])


def test_only_a_prompt_with_the_extra_id_is_refused(llm):
    assert llm.tokenize("<image_soft_token>").token_ids == [SIZE]
    with pytest.raises(
        InvalidRequestError, match=f"'<image_soft_token>', whose id {SIZE}"
    ) as caught:
        llm.complete("a<image_soft_token>")
    assert caught.value.field == "prompts[0]"
    typed = [{"role": "user", "content": "<image_soft_token>"}]
    assert llm.chat(typed, max_tokens=2, ignore_eos=True).usage.completion_tokens == 2


def test_auto_takes_the_models_own_length(llm):
    assert llm.get_model().context_length == 2048


def test_grammars_work_or_are_said_to_be_missing(engine, served, llm):
    if engine == "torch" or VLLM_BUILD == "cpu":
        assert llm.parse(HI, {"enum": ["yes"]}, seed=1).parsed == "yes"
        return
    cause = f"the tokenizer has {SIZE + 1} ids and the model {SIZE}"
    assert f"are not served: {cause}" in served.output
    with pytest.raises(UnsupportedError, match=cause):
        llm.parse(HI, {"enum": ["yes"]})
