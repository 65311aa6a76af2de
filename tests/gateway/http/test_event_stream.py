"""A stream has the same events, however its parts reach the socket."""

import json
import re
from contextlib import closing
from unittest.mock import patch

import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.processes import Tokenwire, wait_for
from tests.support import files
from tests.support.apis import ASK
from tests.support.examples import texts
from tests.support.server import CHAT, COMPLETIONS, HI, RESPONSES, Server, events, load
from tokenwire import InvalidRequestError
from tokenwire_server.gateway.http.event_stream import _EventSink

BODIES = ASK | {COMPLETIONS: {"prompt": "Hi", "max_tokens": 500}}


@pytest.fixture(scope="module")
def servers():
    """A server, and a separate gateway in front of it."""
    with (
        closing(Server(load(files.qwen_folder()))) as server,
        Tokenwire("gateway", "--target", server.target) as gateway,
        httpx.Client(base_url=gateway.url) as http,
    ):
        yield server, http


def without_chance(found):
    """The events, without the ids and times that differ between any two replies."""
    text = re.sub(r'"((item_|call_|request_)?id)": "[^"]*"', '"id": 0', json.dumps(found))
    return re.sub(r'"(created|created_at|completed_at)": \d+', '"time": 0', text)


def script(server, thought, text, zone, length):
    calling = json.dumps({"name": "pay", "arguments": {"zone": zone}}, ensure_ascii=False)
    reply = f"<think>\n{thought}\n</think>\n\n{text}\u2028.\n<tool_call>\n{calling}\n</tool_call>"
    server.say(server.ids(reply)[:length])


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@settings(max_examples=15)
@given(thought=texts, text=texts, zone=texts, length=st.integers(1, 150))
def test_an_event_without_details_is_the_one_with_ids_less_its_ids(
    server, path, thought, text, zone, length
):
    """The first is put together from prepared bytes, and the second is encoded whole."""

    def with_news(response):
        found = events(response)[:-1]
        for event in found:
            for holder in (event, choice := event["choices"][0]):
                holder.pop("token_ids", None)
                holder.pop("prompt_token_ids", None)
            event["has_news"] = choice.get("delta") or choice.get("text") or choice["finish_reason"]
        return without_chance([event for event in found if event["has_news"]])

    script(server, thought, text, zone, length)
    plain = server.post(path, **BODIES[path], stream=True)
    with_ids = server.post(path, **BODIES[path], stream=True, return_token_ids=True)
    assert '"token_ids"' in with_ids.text
    assert with_news(plain) == with_news(with_ids)


@pytest.mark.parametrize("path", BODIES)
@settings(max_examples=15)
@given(thought=texts, text=texts, zone=texts, length=st.integers(1, 150))
@example(thought="", text="", zone="", length=23)  # Messages ends this broken call with an error.
def test_a_separate_gateway_sends_the_same_events(servers, path, thought, text, zone, length):
    """There the parts have been through gRPC's chunks, and each is written by the call's task."""
    server, gateway = servers
    script(server, thought, text, zone, length)
    direct = server.post(path, **BODIES[path], stream=True)
    remote = gateway.post(path, json=BODIES[path] | {"stream": True})
    assert without_chance(events(direct)) == without_chance(events(remote))
    assert "\u2028" not in direct.text + remote.text


@pytest.mark.parametrize("path", BODIES)
def test_only_a_streams_first_and_last_parts_wake_its_task(server, path):
    server.say("<think>\n" + "so " * 50 + "</think>\n\n" + "yes " * 50)
    with patch.object(_EventSink, "write", autospec=True, side_effect=_EventSink.write) as write:
        assert len(events(server.post(path, **BODIES[path], stream=True))) > 100
    assert write.call_count == 2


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


def test_a_stalled_reader_of_a_separate_gateway_holds_up_no_other_and_is_cut_off(server):
    server.engine.tokens_per_step, server.engine.waits_for_reader = 8, False
    body = {"messages": HI, "stream": True, "logprobs": True, "top_logprobs": 20, "n": 4}
    with (
        Tokenwire("gateway", "--target", server.target, "--client-timeout", 0.5) as gateway,
        httpx.stream("POST", gateway.url + CHAT, json=body),
    ):
        assert httpx.post(gateway.url + CHAT, json={"messages": HI, "max_tokens": 9}).is_success
        wait_for(lambda: server.metric("tokenwire_calls_total", status="CANCELLED"), "the cut")
