"""The official OpenAI SDK and LangChain, unchanged."""

import json

import openai
import pytest
from langchain_openai import ChatOpenAI
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from pydantic import BaseModel

from tests.support.examples import NOTE, PING, result
from tests.support.server import COMPLETIONS, HI, events

TWO_CALLS = (
    '<think>\nhm\n</think>\n\n<tool_call>\n{"name": "ping", "arguments": {}}\n</tool_call>\n'
    '<tool_call>\n{"name": "note", "arguments": {"s":"}] it\'s \\"é\\""}}\n</tool_call>'
)


class City(BaseModel):
    """A city."""

    name: str


@pytest.fixture
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_replies_fit_the_sdks_types(server):
    server.say(TWO_CALLS)
    options = {"tools": [PING, NOTE], "logprobs": True, "top_logprobs": 2, "n": 2}
    ChatCompletion.model_validate(server.post(**options).json(), strict=True)
    *chunks, _ = events(server.post(**options, stream=True, stream_options={"include_usage": True}))
    assert len({ChatCompletionChunk.model_validate(c, strict=True).id for c in chunks}) == 1
    reply = server.post(COMPLETIONS, prompt="Hi", logprobs=1).json()
    assert Completion.model_validate(reply, strict=True).usage.completion_tokens == 16


def test_a_calls_id_type_and_name_are_sent_once_and_its_index_always(server):
    server.say(TWO_CALLS)
    *chunks, _ = events(server.post(tools=[PING, NOTE], stream=True))
    deltas = [own for c in chunks for own in c["choices"][0]["delta"].get("tool_calls", ())]
    assert sorted({delta["index"] for delta in deltas}) == [0, 1]
    assert [delta["function"]["name"] for delta in deltas if "id" in delta] == ["ping", "note"]
    assert sum("type" in delta or "name" in delta["function"] for delta in deltas) == 2


def test_the_stream_helper_reads_parallel_calls_and_its_message_goes_back(server, sdk):
    server.say(TWO_CALLS)
    with sdk.chat.completions.stream(model="test", messages=HI, tools=[PING, NOTE]) as stream:
        (choice,) = stream.get_final_completion().choices
    calls = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [own.function.arguments for own in calls] == ["{}", '{"s":"}] it\'s \\"é\\""}']
    server.say("Done")
    history = [*HI, choice.message.model_dump(), *(result("ok", own.id) for own in calls)]
    assert (
        sdk.chat.completions.create(model="test", messages=history).choices[0].message.content
        == "Done"
    )


def test_the_parse_helper(server, sdk):
    server.say('{"name": "Lyon"}')
    reply = sdk.chat.completions.parse(model="test", messages=HI, response_format=City)
    assert reply.choices[0].message.parsed == City(name="Lyon")
    assert '"name"' in server.engine.jobs[-1].sampling.grammar


def test_models_and_errors(sdk):
    assert [model.id for model in sdk.models.list()] == [sdk.models.retrieve("test").id] == ["test"]
    with pytest.raises(openai.NotFoundError):
        sdk.models.retrieve("org/other")
    with pytest.raises(openai.BadRequestError) as caught:
        sdk.chat.completions.create(model="test", messages=HI, max_completion_tokens=10**6)
    assert (caught.value.param, caught.value.code) == (
        "max_completion_tokens",
        "context_length_exceeded",
    )


def test_langchain_calls_tools_and_reads_structured_output(server):
    llm = ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", model="test")
    server.say(
        f"<tool_call>\n{json.dumps({'name': 'City', 'arguments': {'name': 'Lyon'}})}\n</tool_call>"
    )
    (made,) = llm.bind_tools([City]).invoke("Hi").tool_calls
    assert (made["name"], made["args"]) == ("City", {"name": "Lyon"})
    assert llm.with_structured_output(City, method="function_calling").invoke("Hi").name == "Lyon"
    server.say('{"name": "Graz"}')
    assert llm.with_structured_output(City).invoke("Hi") == City(name="Graz")
    assert "".join(chunk.content for chunk in llm.stream("Hi")) == '{"name": "Graz"}'
