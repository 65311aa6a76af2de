"""Two servers behind the real vllm-router."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx
import openai
import pytest

from harness.processes import wait_for
from tests.support import files
from tests.support.commands import scripted_server
from tests.support.examples import user
from tests.support.router import vllm_router
from tests.support.server import CHAT, HI, Server, load

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@pytest.fixture(scope="module")
def fleet():
    model = load(files.qwen_folder())
    with (
        closing(Server(model)) as one,
        closing(Server(model)) as two,
        vllm_router("--worker-urls", one.url, two.url, "--policy", "round_robin") as router,
    ):
        yield router, (one, two)


def test_all_three_apis_run_a_tool_loop(fleet):
    router, servers = fleet
    for server in servers:
        server.call_then_answer("weather", {"city": "Oslo"}, "foggy")
    sdk = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", max_retries=0)
    tool = {"name": "weather", "parameters": SCHEMA}

    ask = {"model": "test", "tools": [{"type": "function", "function": tool}]}
    turn = sdk.chat.completions.create(messages=HI, **ask).choices[0].message
    result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": "foggy"}
    reply = sdk.chat.completions.create(messages=[*HI, turn, result], **ask)
    assert reply.choices[0].message.content == "It is foggy."

    ask = {"model": "test", "tools": [{"type": "function", **tool}], "store": False}
    output = sdk.responses.create(input=HI, **ask).output
    result = {"type": "function_call_output", "call_id": output[-1].call_id, "output": "foggy"}
    assert sdk.responses.create(input=[*HI, *output, result], **ask).output_text == "It is foggy."

    messages = anthropic.Anthropic(base_url=router.url, api_key="none", max_retries=0).messages
    ask = {
        "model": "test",
        "tools": [{"name": "weather", "input_schema": SCHEMA}],
        "max_tokens": 99,
    }
    content = messages.create(messages=HI, **ask).content
    result = {"type": "tool_result", "tool_use_id": content[-1].id, "content": "foggy"}
    history = [*HI, {"role": "assistant", "content": content}, user([result])]
    assert messages.create(messages=history, **ask).content[-1].text == "It is foggy."
    assert all(server.engine.jobs for server in servers)


def test_sampled_ids_pass_at_the_top_level_and_their_loss_is_refused(fleet):
    router, servers = fleet
    for server in servers:
        server.engine.script_for = None
        spelled_out = server.say([i for letter in "Hello" for i in server.ids(letter)])

    def post(**fields):
        body = {"model": "test", "return_token_ids": True, "require_token_reuse": True, **fields}
        return httpx.post(router.url + CHAT, json=body)

    turn = post(messages=HI).json()["choices"][0]["message"]
    history = [*HI, turn, user("More")]
    lost = post(messages=history)
    assert (lost.status_code, lost.json()["error"]["param"]) == (400, "require_token_reuse")
    for entry in (turn["token_ids"], turn):
        kept = post(messages=history, assistant_token_ids=[entry]).json()
        assert kept["token_reuse"]["kept"] == [1]
        assert str(spelled_out)[1:-1] in str(kept["prompt_token_ids"])
    assert post(messages=history, assistant_token_ids=[None]).is_success
    for empty in ([], {"role": "assistant", "content": "Hello"}):
        error = post(messages=history, assistant_token_ids=[empty]).json()["error"]
        assert error["param"] == "assistant_token_ids[0]"
    assert "there are 1 assistant" in post(messages=history, assistant_token_ids=[]).text


def test_no_call_is_lost_while_a_replica_drains():
    def served(server):
        return server.metric("tokenwire_tokens_total", kind="completion")

    def work(number):
        statuses = set()
        with httpx.Client(base_url=router.url, timeout=60) as http:
            while not stop.is_set():
                body = {"model": "test", "messages": [user(str(number))], "max_tokens": 10}
                reply = http.post(CHAT, json=body | {"stream": bool(number % 2)})
                statuses.add((reply.status_code, '"length"' in reply.text))
        return statuses

    stop = threading.Event()
    with (
        scripted_server("--drain-delay", 1) as one,
        scripted_server() as two,
        vllm_router("--worker-urls", one.url, two.url, "--policy", "round_robin") as router,
        ThreadPoolExecutor(8) as pool,
    ):
        outcomes = pool.map(work, range(8))
        try:
            wait_for(lambda: min(served(one), served(two)) > 200, "both to serve")
            one.popen.terminate()
            assert one.popen.wait(30) == 0
            goal = served(two) + 500
            wait_for(lambda: served(two) > goal, "the other to go on")
        finally:
            stop.set()
        assert set().union(*outcomes) == {(200, True)}
