"""A prefill server and a decode server on vLLM's CPU build, joined by NIXL."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM

from harness.processes import free_port, wait_for
from tests.support.adapters import base_model
from tests.support.commands import real_server
from tests.support.examples import user
from tests.support.router import vllm_router
from tests.support.server import CHAT
from tokenwire import Client, InvalidRequestError

pytestmark = pytest.mark.vllm_cpu
CONNECTOR = {"kv_connector": "NixlConnector", "kv_role": "kv_both", "kv_buffer_device": "cpu"}
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
HITS, USAGE = "vllm:external_prefix_cache_hits_total", "vllm:kv_cache_usage_perc"


@pytest.fixture(scope="module")
def pair():
    def start(port):
        env = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
        env |= {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port),
        }
        flags = "--kv-transfer-config", json.dumps(CONNECTOR)
        options = "--served-model-name", "test"
        return stack.enter_context(real_server("vllm", model, *options, flags=flags, env=env))

    model = base_model()  # NIXL compares the two servers' paths.
    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        yield list(pool.map(start, (free_port(), free_port())))


def chat_about(topic):
    return [user(" ".join(f"{topic} {number}" for number in range(80)))]


def unsplit(prompt_ids):
    model = AutoModelForCausalLM.from_pretrained(base_model(), dtype=torch.float32)
    options = {"do_sample": False, "max_new_tokens": 8, "eos_token_id": None}
    return model.generate(torch.tensor([prompt_ids]), **options)[0, len(prompt_ids) :].tolist()


def prefilled(server, chat):
    with Client(server.target) as llm:
        return llm.chat(chat, kv_transfer_params={"do_remote_decode": True}).kv_transfer_params


def test_by_hand_over_grpc(pair):
    (prefill, decode), chat = pair, chat_about("rain")
    before = decode.metric(HITS)
    with Client(decode.target) as llm:
        reply = llm.chat(chat, kv_transfer_params=prefilled(prefill, chat), **GREEDY)
    assert reply.token_ids == unsplit(reply.prompt_token_ids)
    assert decode.metric(HITS) - before >= len(reply.prompt_token_ids) - 1 > 128


def test_behind_vllm_router(pair):
    prefill, decode = pair
    before = decode.metric(HITS)
    options = "--vllm-pd-disaggregation", "--prefill", prefill.url, "--decode", decode.url
    with vllm_router(*options) as router:
        body = {"model": "test", "messages": chat_about("snow"), **GREEDY}
        reply = httpx.post(router.url + CHAT, json=body, timeout=60).raise_for_status().json()
    assert reply["choices"][0]["token_ids"] == unsplit(reply["prompt_token_ids"])
    assert decode.metric(HITS) - before >= len(reply["prompt_token_ids"]) - 1 > 128


def test_a_refused_decode_frees_the_blocks_long_before_their_lease_ends(pair):
    (prefill, decode), chat = pair, chat_about("fog")
    wait_for(lambda: not prefill.metric(USAGE), "earlier blocks to be freed", 10)
    params = prefilled(prefill, chat)
    wait_for(lambda: prefill.metric(USAGE), "the blocks to be held", 10)
    with Client(decode.target) as llm, pytest.raises(InvalidRequestError):
        llm.chat(chat, kv_transfer_params=params, temperature=9)
    wait_for(lambda: not prefill.metric(USAGE), "the blocks to be freed", 10)


def test_an_object_that_lacks_a_key_is_refused_before_it_can_end_the_engine(pair):
    (prefill, decode), chat = pair, chat_about("hail")
    params = prefilled(prefill, chat)
    with Client(decode.target) as llm:
        for key in ("remote_block_ids", "remote_engine_id", "remote_request_id", "remote_port"):
            partial = {name: value for name, value in params.items() if name != key}
            with pytest.raises(InvalidRequestError, match=f"kv_transfer_params.{key}: is required"):
                llm.chat(chat, kv_transfer_params=partial)
        reply = llm.chat(chat, kv_transfer_params=params, **GREEDY)
    assert reply.token_ids == unsplit(reply.prompt_token_ids)
