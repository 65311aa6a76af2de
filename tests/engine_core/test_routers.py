"""What routers read of a real engine core: its KV events, and its gauges."""

import itertools

import httpx
import msgspec
import pytest
import zmq
from vllm.distributed.kv_events import BlockStored, KVEventBatch

from harness.processes import wait_for
from tests.support.adapters import adapter_folder, adapter_weights
from tests.support.examples import user
from tests.support.server import CHAT, HI


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, headers={"authorization": "Bearer one"}) as client:
        yield client


@pytest.fixture(scope="module")
def stored_blocks(http, served):
    """Returns the events that have come since it was last called."""

    def read():
        batches = []
        while events.poll(500):
            batches.append(msgspec.msgpack.decode(events.recv_multipart()[-1], type=KVEventBatch))
        return [each for batch in batches for each in batch.events if type(each) is BlockStored]

    def is_connected():
        http.post("/v1/completions", json={"prompt": [next(firsts)] * 64, "max_tokens": 1})
        return read()

    (source,) = http.get("/kv_event_sources").json().values()
    assert source["endpoint"] == served.events_address
    with zmq.Context() as context, context.socket(zmq.SUB) as events:
        events.subscribe(b"")
        events.bind(source["endpoint"])  # vLLM connects to an address without a wildcard.
        firsts = itertools.count(1000)
        wait_for(is_connected, "an event")
        yield read


def cached_prefix(events, ids, adapter):
    """As a router finds it: by following the blocks' parents from the prompt's start."""
    children = {}
    for event in events:
        parent, size = event.parent_block_hash, event.block_size
        for index, block in enumerate(event.block_hashes):
            tokens = tuple(event.token_ids[index * size : (index + 1) * size])
            children[event.lora_name, parent, tokens] = parent = block
    block, length = None, 0
    while block := children.get((adapter, block, tuple(ids[length : length + size]))):
        length += size
    return length


@pytest.mark.parametrize("case", ["base", "adapter", "reloaded adapter"])
def test_a_subscriber_finds_the_prefix_that_the_engine_has(http, stored_blocks, admin, case):
    adapter = None if case == "base" else "tuned"
    if case == "reloaded adapter":
        admin.load_adapter("tuned", adapter_folder(adapter_weights(1)))
    chat = [{"role": "system", "content": case}, user("Count the days. " * 20)]
    body = {"model": adapter, "messages": chat, "max_tokens": 1}
    http.post(CHAT, json=body).raise_for_status()
    body["messages"] = [*chat, {"role": "assistant", "content": "No."}, *HI]
    ids = http.post(f"{CHAT}/render", json=body).json()["token_ids"]
    predicted = cached_prefix(stored_blocks(), ids, adapter)
    usage = http.post(CHAT, json=body).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == predicted > 32


def test_the_gauge_of_adapters_has_the_callers_name(http, llm):
    with llm.chat_stream(HI, model="tuned", max_tokens=500, ignore_eos=True):
        wait_for(lambda: 'running_lora_adapters="tuned"' in http.get("/metrics").text, "the gauge")
    assert "tuned@" not in http.get("/metrics").text
