"""Updates of a real engine's weights, against transformers on the same folders."""

import re
import sys
from subprocess import check_output

import pytest
import torch
from transformers import LlamaForCausalLM

from harness import hub
from harness.processes import ROOT, SMOLLM2, wait_for
from tests.support import files
from tests.support.adapters import adapter_folder, adapter_weights, base_model, greedy_ids
from tests.support.commands import real_server
from tests.support.manual import run_example
from tests.support.server import begun
from tests.support.weights import GREEDY, PROMPT, greedy, trained
from tokenwire import (
    AbortedError,
    Admin,
    Client,
    InternalError,
    InvalidRequestError,
    UnsupportedError,
)


class TestUpdates:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(tiny_server):
        return tiny_server

    @pytest.fixture
    def admin(self, served):
        with Admin(served.target, api_key="root") as admin:
            admin.update_weights(base_model(), "base")
            yield admin
            admin.resume()
            admin.update_weights(base_model(), "base")

    def test_a_cached_prompt_gets_the_new_weights_answer(self, engine, llm, admin):
        old, again = (llm.complete(PROMPT, max_tokens=12, **GREEDY) for _ in "12")
        assert bool(again.usage.cached_tokens) == (engine == "vllm")
        admin.update_weights(trained(1), "one")
        new = llm.complete(PROMPT, max_tokens=12, **GREEDY)
        assert new.token_ids == greedy(trained(1), PROMPT, 12) != old.token_ids
        assert (new.weights_version, new.usage.cached_tokens) == ("one", 0)
        admin.reset_prefix_cache()
        assert llm.complete(PROMPT, max_tokens=1).usage.cached_tokens == 0

    def test_sixteen_streams_go_on_and_each_says_where_the_weights_changed(self, llm, admin):
        prompts = [[900 + n, *PROMPT[:40]] for n in range(16)]
        streams = [
            llm.complete_stream(ids, max_tokens=400, logprobs=0, **GREEDY) for ids in prompts
        ]
        streams = list(map(begun, streams))
        admin.update_weights(trained(2), "two")
        models = [LlamaForCausalLM.from_pretrained(path) for path in (base_model(), trained(2))]
        for prompt, pending in zip(prompts, streams, strict=True):
            reply = pending.result()
            (change,) = reply.weights_changes
            assert (reply.weights_version, change.weights_version) == ("base", "two")
            ids = torch.tensor([prompt + reply.token_ids])
            old, new = (
                model(ids)
                .logits[0, len(prompt) - 1 : -1]
                .log_softmax(-1)[range(400), reply.token_ids]
                for model in models
            )
            expected = [*old[: change.token_index].tolist(), *new[change.token_index :].tolist()]
            assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=2e-3)

    def test_calls_can_finish_first_or_be_aborted(self, served, llm, admin):
        pending = begun(llm.complete_stream(PROMPT, max_tokens=200, **GREEDY))
        admin.update_weights(trained(1), mode="finish")
        assert (len(pending.result().token_ids), list(pending.result().weights_changes)) == (
            200,
            [],
        )
        pending = begun(llm.complete_stream(PROMPT, max_tokens=1500, **GREEDY))
        admin.pause("abort")
        with pytest.raises(AbortedError):
            pending.result()
        wait_for(lambda: not served.metric("tokenwire_engine_jobs"), "the job to end")
        admin.resume()
        assert llm.complete(PROMPT, max_tokens=5, **GREEDY).token_ids == greedy(
            trained(1), PROMPT, 5
        )

    def test_the_old_weights_go_on_serving_after_a_refusal(self, llm, admin):
        with pytest.raises(InvalidRequestError, match="It lacks"):
            admin.update_weights(adapter_folder(adapter_weights(1)))
        with pytest.raises(UnsupportedError, match="sleep is not supported"):
            admin.sleep()
        assert llm.complete(PROMPT, max_tokens=5, **GREEDY).token_ids == greedy_ids({}, PROMPT, 5)

    def test_a_good_update_recovers_from_one_that_failed_halfway(self, served, llm, admin):
        # The header is as it should be, but for an offset that only the loader checks.
        data = (trained(1) / "model.safetensors").read_bytes()
        damaged = data.replace(b'"data_offsets":[0,', b'"data_offsets":[4,')
        pending = begun(llm.complete_stream(PROMPT, max_tokens=400, **GREEDY))
        with pytest.raises(InternalError, match="an update of the weights failed"):
            admin.update_weights(files.new_folder({"model.safetensors": damaged}))
        assert served.status() == 503
        admin.update_weights(trained(2), "two")
        changes = pending.result().weights_changes
        assert [change.weights_version for change in changes] == ["two"]
        with Client(served.target) as fresh:
            ids = fresh.complete(PROMPT, max_tokens=12, **GREEDY).token_ids
        assert ids == greedy(trained(2), PROMPT, 12)

    @pytest.mark.vllm_cpu
    def test_adapters_outlive_an_update(self, llm, admin):
        ids = llm.complete(PROMPT, model="first", max_tokens=12, **GREEDY).token_ids
        assert ids == greedy_ids(adapter_weights(1), PROMPT, 12)


def test_the_training_example(engine):
    with real_server(engine, SMOLLM2, "--admin-key", "secret") as served:
        command = [sys.executable, "examples/train.py", "secret", served.target, "1"]
        rounds = re.findall(r"(.*): reward .* by (.*)", check_output(command, cwd=ROOT, text=True))
        folder = str(hub.snapshot(SMOLLM2, ["config.json", "model.safetensors"]))
        address = {"localhost:50051": served.target}
        printed = run_example("training.md#your-own-loop:python", {}, address)
        printed += run_example("weights.md:python", {}, address | {"./checkpoint": folder})
    assert re.fullmatch(r"[1-9]\d* of \d+ tokens were sampled\nstep-1\n", printed)
    assert [version for version, _ in rounds] == ["initial", "step-1"]
    assert max(float(gap) for _, gap in rounds) < 1e-3
