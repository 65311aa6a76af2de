"""TRL's own client and trainer, against a server with the flags that `trl vllm-serve` gives."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import trl_training
from tests.support.adapters import base_model
from tests.support.commands import real_server
from tests.support.examples import user
from tokenwire import Client

pytestmark = pytest.mark.vllm_cpu


@pytest.fixture(scope="module")
def served():
    options = *trl_training.serve_flags(), "--api-key", "sesame", "--admin-key", "root"
    with real_server("vllm", base_model(), *options) as server:
        server.trainers_url = server.url.replace("//", "//trl:root@")
        yield server


@pytest.fixture(scope="module")
def client(served):
    from trl.generation.vllm_client import VLLMClient

    return VLLMClient(base_url=served.trainers_url)


def reference_logprobs(ids, temperature=1.0, folder=None):
    """Row i has the scores of the token after ids[i]."""
    model = AutoModelForCausalLM.from_pretrained(folder or base_model(), dtype=torch.float32)
    with torch.no_grad():
        return (model(torch.tensor([ids])).logits[0] / temperature).log_softmax(-1)


def assert_scored_as_by_transformers(output, n, temperature):
    for index, completion in enumerate(output["completion_ids"]):
        prompt = output["prompt_ids"][index // n]
        rows = reference_logprobs(prompt + completion, temperature)[len(prompt) - 1 :]
        positions = output["logprob_token_ids"][index], output["logprobs"][index], completion, rows
        for ids, logprobs, sampled, row in zip(*positions, strict=False):
            assert sampled in ids
            assert logprobs == pytest.approx(row[ids].tolist(), abs=1e-3)
        assert len(positions[0]) == len(completion) > 0


def test_it_generates_from_texts_and_ids_and_chats(client):
    options = {"n": 2, "max_tokens": 4, "temperature": 0.7, "logprobs": 2}
    tokenizer, chat = AutoTokenizer.from_pretrained(base_model()), [user("Why?")]
    from_text = client.generate(["The sky is", "Hello"], **options)
    assert from_text["prompt_ids"] == tokenizer(["The sky is", "Hello"])["input_ids"]
    chatted = client.chat([chat], **options)
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert chatted["prompt_ids"] == [expected]
    by_ids_alone = client.generate([[5, 6, 7]], features=[None], **options)
    for output in (from_text, chatted, client.generate([[5, 6, 7]], **options), by_ids_alone):
        assert_scored_as_by_transformers(output, 2, 0.7)


def test_it_scores_sequences_with_true_ranks(client, served):
    ids = list(range(100, 112))
    scores, rows = client.get_sequence_logprobs([ids], [4]), reference_logprobs(ids)[3:-1]
    assert torch.allclose(torch.tensor(scores["logprobs"][0]), rows.topk(100).values, atol=1e-3)
    actual = rows[range(8), ids[4:]]
    assert torch.allclose(torch.tensor(scores["actual_logprobs"][0])[:, 0], actual, atol=1e-3)


def test_it_reads_the_servers_settings_and_resets_its_cache(client, served):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    info = client.get_server_info()
    assert info["model_config"]["logprobs_mode"] == "processed_logprobs"
    assert (info["weight_transfer_config"], client.get_world_size()) == ({"backend": "nccl"}, 1)
    assert "root" not in str(info)
    with Client(served.target, api_key="sesame") as llm:
        assert llm.get_model().engine_info.logprobs_mode == "processed_logprobs"
        prompt = list(range(100, 400))
        counts = [llm.complete(prompt, max_tokens=1).usage.cached_tokens for _ in range(2)]
        client.reset_prefix_cache()
        counts.append(llm.complete(prompt, max_tokens=1).usage.cached_tokens)
    assert list(map(bool, counts)) == [False, True, False]
    other = AsyncVLLMClient(served.trainers_url, 30)
    assert other.get_dtype() == "torch.float32"
    other.pause()
    assert client._get(f"{client.base_url}/is_paused") == {"is_paused": True}
    other.resume()
    assert client._get(f"{client.base_url}/is_sleeping") == {"is_sleeping": False}


def test_grpo_takes_two_steps(served, tmp_path):
    """Its transfer of the weights needs CUDA, so an update from a folder stands in for that."""
    with trl_training.updates_from_a_folder(tmp_path, served) as versions:
        steps = trl_training.two_steps(base_model(), served.trainers_url, tmp_path, "cpu")
    assert versions == ["step-0", "step-1"]
    trl_training.assert_on_policy(steps)
