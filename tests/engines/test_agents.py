"""Tools and thinking on a real model: SmolLM2 with templates that it was not trained on."""

import json
import subprocess
import sys

import anthropic
import jsonschema
import openai
import pytest

from harness.processes import ROOT, SMOLLM2
from tests.support import files
from tests.support.commands import real_server
from tests.support.examples import result, tool, user

WEATHER = tool("weather", "Gives a city's weather.", city={"enum": ["Lyon", "Graz"]})
ASKED = [user("What is the weather in Lyon?")]
ONE = {"tools": [WEATHER], "parallel_tool_calls": False, "temperature": 0, "max_tokens": 80}
OPENS_THINKING = "{%- if think_first %}{{ '<think>\\n' }}{% endif %}"


@pytest.fixture(scope="module")
def served(engine):
    template = files.trl_templates()["qwen2_5"] + OPENS_THINKING
    path = files.new_folder({"tools.jinja": template}) / "tools.jinja"
    with real_server(engine, SMOLLM2, "--chat-template", path) as server:
        yield server


def close_thinking_early(llm):
    """The model never learnt to close the block, so a bias leads it there."""
    return dict(zip(llm.tokenize("</think>").token_ids, (14, 17, 14), strict=True))


@pytest.mark.parametrize(
    ("choice", "finish"),
    [("required", "tool_calls"), ({"type": "function", "function": {"name": "weather"}}, "stop")],
)
def test_a_forced_call_then_its_result_then_an_answer(llm, choice, finish):
    first = llm.chat(ASKED, tool_choice=choice, chat_template_kwargs={}, **ONE)
    (made,) = first.tool_calls
    assert (made.name, first.finish_reason) == ("weather", finish)
    jsonschema.validate(json.loads(made.arguments), WEATHER["function"]["parameters"])
    history = [*ASKED, first, result("It is 17 degrees and foggy in Lyon.", made.id)]
    assert "17" in llm.chat(history, **ONE).text


def test_json_follows_a_thinking_block_that_the_template_opens(llm):
    schema = WEATHER["function"]["parameters"] | {"additionalProperties": False}
    options = {"chat_template_kwargs": {"think_first": True}, "temperature": 0, "max_tokens": 120}
    reply = llm.parse(ASKED, schema, logit_bias=close_thinking_early(llm), **options)
    jsonschema.validate(reply.parsed, schema)
    assert 0 < reply.usage.reasoning_tokens < reply.usage.completion_tokens


def example(*command):
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_tool_loop_example(served):
    printed = example(sys.executable, "examples/tool_loop.py", served.target)
    assert printed.startswith("call: get_temperature(")
    assert "\nanswer: " in printed


def test_the_rollout_example(served):
    printed = example(sys.executable, "examples/rollout.py", served.target)
    assert printed.count("extends the last one: True") == 2


def test_each_api_gives_the_reply_that_grpc_gives(served, llm):
    expected = llm.chat(
        ASKED, temperature=0, max_tokens=12, prompt_logprobs=0, return_token_ids=True
    )
    shared = {"model": llm.get_model().name, "extra_body": {"temperature": 0}}
    theirs = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused")
    assert (
        theirs.responses.create(input=ASKED, max_output_tokens=12, **shared).output_text
        == expected.text
    )
    claude = anthropic.Anthropic(base_url=served.url, api_key="unused")
    assert (
        claude.messages.create(messages=ASKED, max_tokens=12, **shared).content[0].text
        == expected.text
    )
    shared["extra_body"] |= {"prompt_logprobs": 0}
    chat = theirs.chat.completions.create(messages=ASKED, max_tokens=12, **shared)
    assert chat.choices[0].message.content == expected.text
    ids = list(expected.response.prompt_token_ids)
    scores = llm.complete(ids, max_tokens=0, prompt_logprobs=0).response.choices[0].prompt_logprobs
    pairs = zip(chat.prompt_logprobs[1:], ids[1:], strict=True)
    assert [top[str(i)]["logprob"] for top, i in pairs] == pytest.approx(
        [score.logprob for score in scores[1:]], abs=0.01
    )
