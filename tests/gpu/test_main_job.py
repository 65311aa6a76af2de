"""A real model with the engine's default settings, beside `vllm serve`."""

import signal

import jsonschema
import pytest

from harness.processes import SMOLLM2, wait_for
from tests.gpu.servers import CHATS, LIGHT, assert_same_answers, chat, pair
from tests.support.commands import is_alive
from tests.support.server import begun
from tokenwire import Client


@pytest.fixture(scope="module")
def servers():
    with pair(SMOLLM2, "--max-model-len", 2048) as both:
        yield both


@pytest.fixture
def llm(servers):
    with Client(servers[0].target) as client:
        yield client


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "top_p": 0.9, "seed": 3}])
def test_the_ids_are_those_of_vllm_serve(servers, sampling):
    assert_same_answers(*servers, max_tokens=8, **sampling)


def test_so_are_the_logprobs(servers):
    options = {"max_tokens": 8, "logprobs": True, "top_logprobs": 3}
    found, expected = (
        [token["logprob"] for token in reply["choices"][0]["logprobs"]["content"]]
        for reply in (chat(server, CHATS[1], **options) for server in servers)
    )
    assert found == pytest.approx(expected, abs=1e-3)
    assert len(found) == 8


def test_a_grpc_stream_gives_the_text_that_rest_gives(servers, llm):
    text = "".join(chunk.text for chunk in llm.chat_stream(CHATS[0], temperature=0, max_tokens=12))
    assert text == chat(servers[0], CHATS[0], max_tokens=12)["choices"][0]["message"]["content"]
    assert "Tokyo" in text


def test_json_fits_its_schema(llm):
    schema = LIGHT["function"]["parameters"]
    jsonschema.validate(llm.parse(CHATS[0], schema, temperature=0, max_tokens=100).parsed, schema)


def test_no_first_use_of_a_kernel_was_taken_for_a_stall(servers):
    assert "status=OK" in servers[0].output
    assert "has made no progress" not in servers[0].output


def test_a_signal_to_every_process_drains_and_leaves_none_behind(servers, llm):
    processes = servers[0].tree()
    pending = begun(llm.chat_stream(CHATS[1], max_tokens=60, ignore_eos=True))
    for process in processes:
        process.send_signal(signal.SIGTERM)
    assert (pending.result().usage.completion_tokens, servers[0].popen.wait(60)) == (60, 0)
    wait_for(lambda: not any(map(is_alive, processes)), "the engine to end")
