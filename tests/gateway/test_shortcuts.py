"""The gateway's quick ways give what its general ways give."""

import json
import re
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.apis import ASK
from tests.support.examples import assistant, call, mutate, result, texts, user
from tests.support.server import COMPLETIONS, HI, RESPONSES, events
from tokenwire import InvalidRequestError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire.wire.messages import read_message
from tokenwire_server.gateway.http.exchange import Exchange
from tokenwire_server.gateway.openai.usual_messages import add_if_usual

BODIES = ASK | {COMPLETIONS: {"prompt": "Hi", "max_tokens": 500}}
USUAL = [
    user("Hi") | {"name": "Ann"},
    assistant(None, call("pay", {"zone": "a"}), refusal=None),
    assistant("Yes", reasoning="Hm", reasoning_content="Well"),
    result("paid"),
]


@settings(max_examples=500)
@given(st.sampled_from(USUAL), st.data())
def test_a_usual_message_is_read_as_any_other_is(message, data):
    assert add_if_usual(ChatRequest(), message)
    changed = mutate(message, data, st.sampled_from([None, "", "x", 1, True, [], {}, ["x"]]))
    if add_if_usual(request := ChatRequest(), changed):
        assert list(request.messages) == [read_message(changed, "message")]
    else:
        assert not request.messages


def without_chance(response):
    """The events, without the ids and times that differ between any two replies."""
    text = re.sub(
        r'"((item_|call_|request_)?id)": "[^"]*"', '"id": 0', json.dumps(events(response))
    )
    return re.sub(r'"(created|created_at|completed_at)": \d+', '"time": 0', text)


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=15)
@given(thought=texts, text=texts, zone=texts, length=st.integers(1, 150))
@example(thought="", text="", zone="", length=23)  # Messages ends this broken call with an error.
def test_pieces_written_directly_are_those_that_chunks_give(
    server, path, thought, text, zone, length
):
    calling = json.dumps({"name": "pay", "arguments": {"zone": zone}}, ensure_ascii=False)
    reply = f"<think>\n{thought}\n</think>\n\n{text}\u2028.\n<tool_call>\n{calling}\n</tool_call>"
    server.say(server.ids(reply)[:length])
    direct = server.post(path, **BODIES[path], stream=True)
    with patch.object(Exchange, "_send_piece", return_value=False):
        by_chunks = server.post(path, **BODIES[path], stream=True)
    assert without_chance(direct) == without_chance(by_chunks)
    assert "\u2028" not in direct.text


@pytest.mark.parametrize("path", BODIES)
def test_nearly_every_token_is_written_directly(server, path):
    sent, send = [], Exchange._send_piece
    server.say("<think>\n" + "so " * 50 + "</think>\n\n" + "yes " * 50)
    with patch.object(Exchange, "_send_piece", lambda *own: sent.append(send(*own)) or sent[-1]):
        server.post(path, **BODIES[path], stream=True)
    assert sum(sent) > 90


def test_a_caller_can_ask_for_coarser_chunks(server):
    server.engine.waits_for_reader = False
    stream = server.client.chat_stream(HI, max_tokens=45, stream_interval=20, return_token_ids=True)
    sizes = [len(chunk.token_ids) for chunk in stream]
    assert (sizes, stream.reply().text) == ([1, 20, 20, 4], " 1" * 45)
    with pytest.raises(InvalidRequestError, match="stream_interval: must be"):
        server.client.chat(HI, stream_interval=-1)


@pytest.mark.parametrize("path", BODIES)
def test_every_http_api_takes_a_stream_interval(server, path):
    limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
    server.engine.waits_for_reader = False
    response = server.post(path, **BODIES[path] | {limit: 45}, stream=True, stream_interval=20)
    assert response.text.count('"' + " 1" * 20 + '"') == 2
    assert "x-tokenwire-ignored" not in response.headers


def test_a_stop_string_ends_coarse_chunks_at_the_same_text(server):
    server.engine.waits_for_reader = False
    server.say("one two three four five six seven")
    reply = server.client.chat_stream(HI, stop=[" five"], stream_interval=3).reply()
    assert (reply.text, reply.finish_reason) == ("one two three four", "stop")
