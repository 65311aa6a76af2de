"""A model that was trained to call tools, with no flags and no forcing."""

import itertools
import json

import openai
import pytest

from harness.processes import GRANITE
from tests.support.commands import real_server
from tests.support.examples import result, tool, user

TOOLS = [
    tool("get_current_city", "Returns the city that the user is in."),
    tool("get_temperature", "Returns the temperature in a city.", city={"type": "string"}),
]
ASKED = user("How warm is it here? Find out where I am first.")
# The second call needs the first one's result.
STEPS = [
    (("get_current_city", {}), '{"city": "Lyon"}'),
    (("get_temperature", {"city": "Lyon"}), '{"celsius": 17}'),
]
OPTIONS = {"tools": TOOLS, "temperature": 0, "max_tokens": 60}


@pytest.fixture(scope="module")
def served(engine):
    # On a CPU, vLLM needs this many gigabytes of cache for the model's whole context.
    with real_server(engine, GRANITE, env={"VLLM_CPU_KVCACHE_SPACE": "2"}) as server:
        yield server


def assert_each_prompt_extends_the_last(turns):
    for (prompt, sampled), (later, _) in itertools.pairwise(turns):
        assert later[: len(prompt) + len(sampled)] == prompt + sampled


def test_over_grpc(llm):
    history, turns = [ASKED], []

    def reply():
        history.append(llm.chat_stream(history, return_token_ids=True, **OPTIONS).reply())
        turns.append((history[-1].prompt_token_ids, history[-1].token_ids))
        return history[-1]

    for expected, outcome in STEPS:
        (call,) = (made := reply()).tool_calls
        assert (call.name, json.loads(call.arguments)) == expected
        assert (made.text, made.finish_reason) == ("", "tool_calls")
        history.append(result(outcome, call.id))
    answer = reply()
    assert ("17" in answer.text, answer.finish_reason) == (True, "stop")
    assert answer.response.token_reuse.kept == [1, 3]
    assert_each_prompt_extends_the_last(turns)


def test_through_the_openai_sdk(served):
    history, turns = [ASKED], []

    def reply():
        with openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused") as sdk:
            response = sdk.chat.completions.create(
                model=GRANITE, messages=history, extra_body={"return_token_ids": True}, **OPTIONS
            )
        history.append(response.choices[0].message)
        turns.append((response.prompt_token_ids, history[-1].token_ids))
        return response

    for expected, outcome in STEPS:
        (call,) = reply().choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == expected
        history.append(result(outcome, call.id))
    answer = reply()
    assert "17" in answer.choices[0].message.content
    assert answer.token_reuse == {"kept": [1, 3], "reencoded": []}
    assert_each_prompt_extends_the_last(turns)
