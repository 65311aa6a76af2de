"""A streamed two-step tool loop through each SDK, with its defaults."""

import asyncio

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from mistralai.client import Mistral
from mistralai.client.models import BaseModelCard

from tests.support import files

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
QUESTION = [{"role": "user", "content": "How is it in Oslo?"}]


def weather(city: str) -> str:
    """Gives a city's weather."""
    return {"Oslo": "foggy"}[city]


@pytest.fixture
def server(start, monkeypatch):
    server = start(api_keys=["key"])
    server.call_then_answer("weather", {"city": "Oslo"}, "foggy")
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")  # It would send traces to OpenAI.
    return server


@pytest.mark.parametrize("remembers", [False, True])
def test_openai_responses(server, remembers):
    client, tools = openai.OpenAI(), [{"type": "function", "name": "weather", "parameters": SCHEMA}]
    with client.responses.stream(model="test", input=QUESTION, tools=tools) as stream:
        first = stream.get_final_response()
    _, call = first.output
    output = {"type": "function_call_output", "call_id": call.call_id, "output": "foggy"}
    history = {"input": [*QUESTION, *first.output, output]}
    if remembers:
        history = {"input": [output], "previous_response_id": first.id}
    with client.responses.stream(model="test", tools=tools, **history) as stream:
        assert stream.get_final_response().output_text == "It is foggy."
    assert "Oslo?<|im_end|>\n<|im_start|>assistant\n<think>\nHm.\n</think>" in server.last_prompt()


def test_the_agents_sdk(server):
    agents.set_tracing_disabled(True)

    async def converse():
        agent = agents.Agent(
            "Guide", "Be brief.", tools=[agents.function_tool(weather)], model="test"
        )
        run = agents.Runner.run_streamed(agent, "How is it in Oslo?")
        async for _ in run.stream_events():
            pass
        return run.final_output

    assert asyncio.run(converse()) == "It is foggy."


def test_pydantic_ai(server):
    async def converse():
        agent = pydantic_ai.Agent("openai:test", tools=[weather])
        async with agent.run_stream("How is it in Oslo?") as run:
            return await run.get_output()

    assert asyncio.run(converse()) == "It is foggy."
    assert server.service.metrics.http_requests["/v1/responses", 200] == 2


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_anthropic(server, display):
    client = anthropic.Anthropic(base_url=server.url, api_key="key")
    options = {"model": "test", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    options["thinking"] = {"type": "adaptive", "display": display}
    with client.messages.stream(messages=QUESTION, max_tokens=32000, **options) as stream:
        first = stream.get_final_message()
    thought, call = first.content
    assert (first.stop_reason, thought.thinking) == ("tool_use", "Hm." * (display != "omitted"))
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    history = [*QUESTION, {"role": "assistant", "content": first.content}]
    history.append({"role": "user", "content": [result]})
    with client.messages.stream(messages=history, max_tokens=32000, **options) as stream:
        second = stream.get_final_message()
    assert (second.content[-1].text, second.stop_reason) == ("It is foggy.", "end_turn")
    assert "<think>\nHm.\n</think>" in server.last_prompt()
    counted = client.messages.count_tokens(messages=history, **options).input_tokens
    assert counted == second.usage.input_tokens == len(server.engine.jobs[-1].prompt.ids)


def test_mistral(server):
    client = Mistral(api_key="key", server_url=server.url)
    (card,) = client.models.list().data
    assert isinstance(card, BaseModelCard)
    assert (card.capabilities.function_calling, card.capabilities.completion_fim) == (True, False)
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    options = {"model": card.id, "tools": tools}
    stream = client.chat.stream(messages=QUESTION, tool_choice="any", random_seed=7, **options)
    deltas = [event.data.choices[0].delta for event in stream]
    assert server.engine.jobs[-1].sampling.seed == 7
    (call,) = [call for delta in deltas for call in delta.tool_calls or ()]
    assert call.function.arguments == '{"city": "Oslo"}'
    thoughts = [part for delta in deltas for part in delta.content or ()]
    history = [*QUESTION, {"role": "assistant", "content": thoughts, "tool_calls": [call]}]
    history.append({"role": "tool", "name": "weather", "tool_call_id": call.id, "content": "foggy"})
    chunks = [event.data for event in client.chat.stream(messages=history, **options)]
    texts = [chunk.choices[0].delta.content for chunk in chunks]
    assert "".join(text for text in texts if isinstance(text, str)) == "It is foggy."
    assert chunks[-1].usage.prompt_tokens == len(server.engine.jobs[-1].prompt.ids)
    assert "<think>\nHm.\n</think>" in server.last_prompt()


def test_mistrals_prefix_starts_the_reply(start):
    server = start(files.mistral_file(13))
    server.say(" foggy.")
    messages = [*QUESTION, {"role": "assistant", "content": "It is", "prefix": True}]
    reply = Mistral(api_key="key", server_url=server.url).chat.complete(
        model="test", messages=messages
    )
    assert reply.choices[0].message.content == "It is foggy."
    assert server.last_prompt().endswith("[/INST]It is")


@pytest.mark.parametrize("suffix", [None, "\nreturn x"])
@pytest.mark.parametrize("is_tekken", [False, True])
def test_mistrals_fill_in_the_middle(start, is_tekken, suffix):
    server = start(files.TEKKEN if is_tekken else files.mistral_file(3))
    server.say("x = 1")
    fim = Mistral(api_key="key", server_url=server.url).fim
    request = {"model": "test", "prompt": "def f():\n", "suffix": suffix}
    assert fim.complete(**request).choices[0].message.content.strip() == "x = 1"
    assert (
        server.client.detokenize(server.engine.jobs[-1].prompt.ids).replace("[PREFIX] ", "[PREFIX]")
        == f"<s>[SUFFIX]{suffix or ''}[PREFIX]def f():\n"
    )
    pieces = [event.data.choices[0].delta.content for event in fim.stream(**request)]
    assert "".join(pieces).strip() == "x = 1"
