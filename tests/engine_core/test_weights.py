"""Pauses, updates, transfers and sleep, against transformers on the same weights."""

import time

import httpx
import pytest
from safetensors.numpy import load_file

from tests.support.adapters import adapter_folder, adapter_weights, base_model, greedy_ids
from tests.support.server import begun
from tests.support.weights import GREEDY, PROMPT, greedy, trained
from tokenwire import AbortedError, Client, InvalidRequestError

NORM = "model.norm.weight"


@pytest.fixture
def post(served, admin):
    with httpx.Client(base_url=served.url, headers={"authorization": "Bearer root"}) as http:
        yield lambda path, **body: http.post(path, json=body, timeout=60)


def answer(served):
    with Client(served.target, api_key="one") as llm:  # An older one may have seen it unready.
        return llm.complete(PROMPT, max_tokens=12, **GREEDY).token_ids


def connect(post, folder):
    file = str(folder / "model.safetensors")
    post("/init_weight_transfer_engine", init_info={"file": file}).raise_for_status()


def send(post, is_sent=bool):
    tensors = load_file(base_model() / "model.safetensors")
    names = list(filter(is_sent, tensors))
    shapes, types = [tensors[name].shape for name in names], ["float32"] * len(names)
    update = {"names": names, "shapes": shapes, "dtype_names": types}
    post("/update_weights", update_info=update).raise_for_status()


def test_a_pause_holds_a_stream_and_an_update_changes_its_rest(llm, admin):
    llm.complete(PROMPT, max_tokens=1)
    pending = begun(llm.complete_stream(PROMPT, max_tokens=300, **GREEDY))
    admin.pause()
    time.sleep(2)
    assert not pending.done()
    admin.update_weights(trained(1), "one")
    admin.resume()
    ids, (change,) = pending.result().token_ids, pending.result().weights_changes
    old, new = ids[: change.token_index], ids[change.token_index :]
    assert old == greedy(base_model(), PROMPT, len(old))
    assert new[:20] == greedy(trained(1), PROMPT + old, 20)


def test_a_pause_can_abort(served, llm, admin):
    pending = begun(llm.complete_stream(PROMPT, max_tokens=1500, **GREEDY))
    admin.pause("abort")
    assert isinstance(pending.exception(), AbortedError)
    admin.resume()
    assert answer(served) == greedy(base_model(), PROMPT, 12)


def test_resetting_the_cache_restarts_running_calls_only_if_asked(llm, post):
    pending = begun(llm.complete_stream(PROMPT, max_tokens=600, **GREEDY))
    assert post("/reset_prefix_cache").json()["success"] is False
    assert llm.complete(PROMPT, max_tokens=1).usage.cached_tokens > 0
    assert post("/reset_prefix_cache?reset_running_requests=true").json()["success"] is True
    assert pending.result().token_ids[:100] == greedy(base_model(), PROMPT, 100)
    assert post("/reset_prefix_cache").json()["success"] is True
    assert llm.complete(PROMPT, max_tokens=1).usage.cached_tokens == 0


def test_a_whole_transfer_is_served_and_the_next_may_leave_out_the_names(served, post):
    connect(post, trained(1))
    for is_sent in (bool, lambda _: False):
        post("/start_weight_update").raise_for_status()
        send(post, is_sent)
        post("/finish_weight_update").raise_for_status()
        assert answer(served) == greedy(trained(1), PROMPT, 12) != greedy(base_model(), PROMPT, 12)


def test_a_transfer_that_lacks_a_tensor_is_not_served_until_that_comes(served, post):
    connect(post, trained(2))
    post("/start_weight_update").raise_for_status()
    send(post, lambda name: name != NORM)
    refused = post("/finish_weight_update")
    assert (refused.status_code, served.status()) == (400, 503)
    assert "lacks 1 of the model's tensors: norm.weight" in refused.text
    assert post("/resume").status_code == 400
    send(post, lambda name: name == NORM)
    post("/finish_weight_update").raise_for_status()
    assert answer(served) == greedy(trained(2), PROMPT, 12)


@pytest.mark.parametrize("between", ["another start", "another trainer", "sleep"])
def test_the_half_of_an_abandoned_transfer_counts_for_nothing(served, post, admin, between):
    connect(post, trained(1))
    post("/start_weight_update").raise_for_status()
    send(post, lambda name: name != NORM)
    if between == "sleep":
        admin.sleep(discard_weights=True)
        assert admin.wake().pause_reason
    elif between == "another trainer":
        connect(post, trained(2))
    if between != "another start":
        assert post("/finish_weight_update").status_code == 400
    post("/start_weight_update").raise_for_status()
    send(post, lambda name: name == NORM)
    assert post("/finish_weight_update").status_code == 400
    admin.update_weights(trained(2))
    assert answer(served) == greedy(trained(2), PROMPT, 12)


def test_an_adapter_is_not_loaded_into_sleeping_memory(llm, admin):
    folder = adapter_folder(adapter_weights(5))
    admin.sleep()
    with pytest.raises(InvalidRequestError, match="wake its weights first"):
        admin.load_adapter("late", folder)
    admin.wake("weights")
    admin.load_adapter("late", folder)
    admin.wake()
    ids = llm.complete(PROMPT, model="late", max_tokens=8, **GREEDY).token_ids
    assert ids == greedy_ids(adapter_weights(5), PROMPT, 8)
    admin.unload_adapter("late")
