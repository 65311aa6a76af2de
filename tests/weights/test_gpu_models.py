"""The models that the GPU checks make are what they are meant to be."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.gpu.models import KINDS, MISTRALS, mistral_without_weights, random_adapter, random_model
from tests.support.server import HI, Server, load
from tokenwire_server.checkpoint import resolve
from tokenwire_server.weights.adapters import AdapterChecker, AdapterFiles, AdapterSupport
from tokenwire_server.weights.updates import UpdateChecker


def replies(model):
    ids = model.generate(torch.tensor([[5, 6, 7], [8, 9, 10]]), max_new_tokens=4, do_sample=False)
    return ids[:, 3:].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_replies_vary_with_the_prompt_and_the_seed_and_one_model_updates_the_other(kind):
    old, new = random_model(kind), random_model(kind, seed=1)
    first, second = (replies(AutoModelForCausalLM.from_pretrained(each)) for each in (old, new))
    assert first[0] != first[1] != second[1]
    assert UpdateChecker(resolve(str(old))).check(str(new)).folder == new


def test_the_adapter_fits_and_changes_the_replies():
    checker = AdapterChecker(resolve(str(random_model())))
    assert checker.check(AdapterFiles.find(str(random_adapter())), AdapterSupport()) == 8
    base = replies(model := AutoModelForCausalLM.from_pretrained(random_model()))
    assert replies(PeftModel.from_pretrained(model, random_adapter())) != base


@pytest.mark.parametrize("name", MISTRALS)
def test_mistrals_tokenizer_is_as_large_as_its_model(name):
    server = Server(load(mistral_without_weights(name)))
    assert server.client.tokenize_chat(HI).count
    assert server.tokenizer.vocab_size == resolve(str(mistral_without_weights(name))).vocab_size
    server.close()
