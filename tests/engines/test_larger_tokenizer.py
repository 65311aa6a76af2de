"""A tokenizer with one more id than its model, as Gemma 3 1B has."""

import pytest

from tests.support import checkpoints, files
from tests.support.commands import VLLM_BUILD, real_server
from tests.support.server import HI
from tokenwire import InvalidRequestError, UnsupportedError

SIZE = files.SMALL_VOCABULARY + 1


@pytest.fixture(scope="module")
def served(engine):
    content = {
        "tokenizer.json": files.small_tokenizer(["<eos>", "<image_soft_token>"]).to_str(),
        "tokenizer_config.json": {"eos_token": "<eos>"},
        "chat_template.jinja": "{{ messages[0].content }}",
    }
    with real_server(
        engine, checkpoints.tiny_llama(SIZE, content), "--max-model-len", "auto"
    ) as server:
        yield server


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
