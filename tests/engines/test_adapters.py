"""LoRA adapters on real vLLM, against transformers on the merged weights."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.processes import wait_for
from tests.support.adapters import adapter_folder, adapter_weights, base_model, greedy_ids
from tests.support.manual import run_example
from tests.support.weights import GREEDY, PROMPT
from tokenwire import Admin, InvalidRequestError, ModelNotFoundError, UnsupportedError

pytestmark = pytest.mark.vllm_cpu


def weights(name):
    return {"first": adapter_weights(1), "wide": adapter_weights(2, 24), "": {}}[name]


@pytest.fixture(scope="module")
def served(tiny_server):
    return tiny_server


@pytest.fixture
def admin(served):
    with Admin(served.target, api_key="root") as admin:
        yield admin


def assert_each_model_gives_its_ids(llm):
    names = ["", "first", "wide"]
    expected = [greedy_ids(weights(name), PROMPT, 24) for name in names]
    assert len(set(map(tuple, expected))) == 3
    streams = [
        llm.complete_stream(PROMPT, model=name, max_tokens=24, **GREEDY) for name in names * 3
    ]
    assert [stream.reply().token_ids for stream in streams] == expected * 3


def test_the_base_and_its_adapters_run_side_by_side(llm):
    assert_each_model_gives_its_ids(llm)


def test_a_reload_gives_new_calls_the_new_weights_and_lets_a_running_one_finish(served, llm, admin):
    old, new = adapter_weights(3), adapter_weights(4)
    folder = adapter_folder(old)
    assert not admin.load_adapter("trained", folder)
    running = llm.complete_stream(PROMPT, model="trained", max_tokens=1000, **GREEDY)
    wait_for(lambda: served.metric("tokenwire_engine_jobs"), "the call to run")
    shutil.copytree(adapter_folder(new), folder, dirs_exist_ok=True)
    assert admin.load_adapter("trained", folder)
    shutil.rmtree(folder)
    assert served.metric("tokenwire_engine_jobs") == 1
    fresh, again = (llm.complete(PROMPT, model="trained", max_tokens=12, **GREEDY) for _ in "12")
    assert fresh.token_ids == again.token_ids == greedy_ids(new, PROMPT, 12)
    assert (bool(fresh.usage.cached_tokens), bool(again.usage.cached_tokens)) == (False, True)
    admin.unload_adapter("trained")
    assert served.metric("tokenwire_engine_jobs") == 0
    assert running.reply().token_ids == greedy_ids(old, PROMPT, 1000)
    with pytest.raises(ModelNotFoundError):
        llm.complete(PROMPT, model="trained")


def test_bad_adapters_harm_no_running_call(llm, admin):
    norm = {
        name.replace("self_attn.q_proj", "input_layernorm"): matrix
        for name, matrix in weights("first").items()
    }
    bad = {
        "has no adapter_config.json": base_model(),
        "--max-lora-rank is 32": adapter_folder(adapter_weights(1, 40), rank=40),
        "vLLM refuses it": adapter_folder(norm),
    }
    with ThreadPoolExecutor(1) as pool:
        others = pool.submit(assert_each_model_gives_its_ids, llm)
        for cause, folder in bad.items():
            with pytest.raises(InvalidRequestError, match=cause):
                admin.load_adapter("first", folder)
        others.result()
    assert_each_model_gives_its_ids(llm)


def test_the_manuals_example(served):
    changes = {
        "localhost:50051": served.target,
        "./adapters/support": str(adapter_folder(adapter_weights(6))),
    }
    assert f"('support', '{base_model()}')" in run_example("adapters.md:python", {}, changes)


def test_the_slot_that_this_build_gives_the_base_model_stays_empty(llm, admin):
    folder = adapter_folder(adapter_weights(5))
    for name in ("third", "fourth"):
        admin.load_adapter(name, folder)
    with pytest.raises(UnsupportedError, match="4 adapters at most"):
        admin.load_adapter("fifth", folder)
    assert_each_model_gives_its_ids(llm)
    for name in ("third", "fourth"):
        admin.unload_adapter(name)
