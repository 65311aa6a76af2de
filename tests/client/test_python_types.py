"""Replies, chunks, schemas and tools as Python programs expect them to be."""

import copy
import json
import pickle
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from google.protobuf.json_format import MessageToDict
from openai.types.chat import ChatCompletionMessage
from pydantic import BaseModel, Field

import tokenwire
from tests.support.examples import NOTE, result, user
from tests.support.server import HI
from tokenwire import Client
from tokenwire.v1.generation_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP


@dataclass
class City:
    name: str


def test_a_chunk_names_its_finish_reason_as_a_reply_does(server):
    *others, last = stream = list(server.client.chat_stream(HI, max_completion_tokens=3))
    assert last.finish_reason == "length" == json.loads(json.dumps(last.finish_reason))
    assert last.finish_reason == FINISH_REASON_LENGTH
    assert last.finish_reason not in ("stop", FINISH_REASON_STOP)
    assert not any(chunk.finish_reason for chunk in others)
    assert last.HasField("usage")
    assert MessageToDict(last) == MessageToDict(last.proto)
    assert pickle.loads(pickle.dumps(stream)) == stream


def test_a_history_saved_as_json_gives_the_same_prompt(server):
    llm = server.client
    server.say('<think>so</think><tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>')
    reply = llm.chat(HI, tools=[NOTE], return_token_ids=True)
    history = [*HI, reply, result("ok", reply.tool_calls[0].id)]
    saved = json.loads(json.dumps(history))
    assert saved[1] == reply.to_dict()
    assert saved[1]["token_ids"] == reply.token_ids
    assert ChatCompletionMessage(**saved[1]).tool_calls[0].function.name == "note"
    assert llm.tokenize_chat(saved, tools=[NOTE]) == llm.tokenize_chat(history, tools=[NOTE])
    for twin in (copy.deepcopy(reply), pickle.loads(pickle.dumps(reply))):
        assert (twin, twin.response) == (reply, reply.response)
    with pytest.raises(TypeError, match="to_dict"):
        reply["content"] = "edited"


def test_a_misspelt_key_of_a_message_is_refused_and_a_note_is_not(server):
    with pytest.raises(tokenwire.InvalidRequestError, match=r"\[1\].tool_call: .*'tool_calls'"):
        server.client.tokenize_chat([*HI, {"role": "assistant", "tool_call": []}])
    noted = [{**HI[0], "id": 7, "time": 0, "content_type": "text"}]
    assert server.client.tokenize_chat(noted) == server.client.tokenize_chat(HI)


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (City, '{"name": "Lyon"}', City("Lyon")),
        (dict[str, City], '{"a": {"name": "Lyon"}}', {"a": City("Lyon")}),
        (Literal["yes", "no"], '"no"', "no"),
    ],
)
def test_parse_takes_any_type(server, kind, text, value):
    server.say(text)
    reply = server.client.parse(HI, kind, n=2)
    assert [choice.parsed for choice in reply.choices] == [reply.parsed, value]


def test_a_function_or_a_class_is_a_tool(server):
    def weather(city: Annotated[str, Field(description="Its name.")], days: int = 1):
        """Says what the weather is."""

    class Note(BaseModel):
        """Keeps a text."""

        title: str

    server.client.chat(HI, tools=[weather, Note, City], max_tokens=1)
    listed = server.last_prompt().rpartition("<tools>")[2].partition("</tools>")[0].strip()
    first, second, third = (json.loads(line)["function"] for line in listed.splitlines())
    assert (first["name"], first["description"]) == ("weather", "Says what the weather is.")
    assert first["parameters"]["required"] == ["city"]
    assert first["parameters"]["properties"] == {
        "city": {"description": "Its name.", "type": "string"},
        "days": {"default": 1, "type": "integer"},
    }
    assert (second["description"], *second["parameters"]["properties"]) == (
        "Keeps a text.",
        "title",
    )
    assert (third["name"], third.get("description")) == ("City", None)
    with pytest.raises(tokenwire.InvalidRequestError, match=r"tools\[0\]: has no name"):
        server.client.chat(HI, tools=[lambda city: 1])


def test_each_choice_is_a_reply(server):
    server.engine.script_for = lambda job: [server.ids(str(job.sampling.seed)), [server.eos]]
    choices = server.client.chat(HI, n=3, seed=5).choices
    assert [(choice.text, choice["content"]) for choice in choices] == [(n, n) for n in "567"]
    assert server.client.tokenize_chat([*HI, choices[2]]) == server.client.tokenize_chat(
        [*HI, {"role": "assistant", "content": "7"}]
    )


def test_a_url_is_a_target(server):
    for target in (f"http://{server.target}", f"grpc://{server.target}/"):
        with Client(target) as llm:
            assert llm.count("the") == 1
    with pytest.raises(ValueError, match="/v1 is for an HTTP client"):
        Client(f"{server.url}/v1")
    with Client(f"https://{server.target}", max_retries=0) as llm:  # noqa: SIM117
        with pytest.raises(tokenwire.UnavailableError):  # It must not fall back on plain text.
            llm.count("the")


def test_a_data_set_goes_in_a_few_calls(server):
    llm, texts = server.client, [str(number) for number in range(5000)]
    assert [tokens.token_ids for tokens in llm.tokenize_batch(texts)] == list(
        map(server.ids, texts)
    )
    server.engine.script_for = lambda job: [job.prompt.ids, [server.eos]]
    reply = llm.complete(texts)
    assert [(c.index, c.text) for c in reply.response.choices] == list(enumerate(texts))
    assert reply.usage.prompt_tokens == sum(len(server.ids(text)) for text in texts)
    with pytest.raises(tokenwire.ContextLengthError, match=r"prompts\[1500\]"):
        llm.complete([[5]] * 1500 + [[5] * 9000])
    chats = [[user(text), {"role": "assistant", "content": text}] for text in texts[:1500]]
    options = {"return_assistant_mask": True, "add_generation_prompt": False}
    masked = llm.tokenize_chat_batch(iter(chats), **options)
    assert server.metric("tokenwire_calls_total", method="TokenizeChatBatch") == 2
    assert masked[::499] == [llm.tokenize_chat(chat, **options) for chat in chats[::499]]
    with pytest.raises(tokenwire.InvalidRequestError, match=r"chats\[1100\].messages\[0\].role"):
        llm.tokenize_chat_batch([*chats[:1100], [{"role": "robot", "content": ""}]])
