"""How calls end: by the caller's leaving, by overload, or by the engine's failing."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from unittest.mock import Mock, patch
from urllib.parse import urlsplit

import httpx
import pytest

from tests.support.commands import scripted_server
from tests.support.examples import user
from tests.support.garbage import no_more_of
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, assert_idle, events
from tokenwire import (
    Client,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
)
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire_server.output.choice import Choice
from tokenwire_server.service.generation.chat import ChatPlan


@contextmanager
def raw_post(server, **fields):
    body, address = json.dumps({"messages": HI, **fields}).encode(), urlsplit(server.url)
    with socket.create_connection((address.hostname, address.port)) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        connection.sendall(head.encode() + body)
        yield connection


@pytest.mark.parametrize("n", [1, 3])
@pytest.mark.parametrize("script", [[HANG], [[5], HANG]], ids=["queued", "generating"])
@pytest.mark.parametrize("way", ["unary", "stream", "deadline", "rest unary", "rest stream"])
def test_every_way_of_leaving_frees_the_engine(server, way, script, n):
    server.engine.script = script
    if way == "deadline":
        with pytest.raises(DeadlineExceededError):
            server.client.chat(HI, n=n, timeout=0.3)
    elif way.startswith("rest"):
        with raw_post(server, n=n, stream=way == "rest stream"):
            server.wait_until_busy(n)
    else:
        chat, request = server.client.stubs.chat, ChatRequest(messages=HI, sampling={"n": n})
        rpc = chat.Chat.future(request) if way == "unary" else chat.ChatStream(request)
        server.wait_until_busy(n)
        rpc.cancel()
    assert_idle(server)
    assert server.metric("tokenwire_calls_total", status="CANCELLED") == 1


def test_a_reused_request_id_is_only_a_label(server):
    options = {"metadata": {"x-request-id": "retry-me"}, "max_tokens": 60}
    first, second = (server.client.chat_stream(HI, **options) for _ in range(2))
    server.wait_until_busy(2)
    first.close()
    assert second.reply().usage.completion_tokens == 60


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ([UnavailableError("aborted")], UnavailableError),
        ([], InternalError),
        ([KeyError("/srv/x")], InternalError),
    ],
)
def test_a_broken_stream_never_looks_finished(server, ending, error):
    server.engine.script = [[70], [71], [72], *ending]
    chunks = []
    with Client(server.target, max_retries=4) as client, pytest.raises(error) as caught:
        chunks.extend(client.chat_stream(HI))
    assert [chunk.finish_reason for chunk in chunks] == [0, 0, 0]
    assert len(server.engine.jobs) == 1
    assert "/srv" not in str(caught.value)
    *deltas, last = events(server.post(stream=True))
    assert last["error"]["type"] == "server_error"
    assert not any(delta["choices"][0]["finish_reason"] for delta in deltas)
    assert server.post().status_code in (500, 503)
    assert_idle(server)


def test_a_failure_after_the_last_chunk_does_not_lose_it(server, monkeypatch):
    async def then_fail(request, caller, sink, real=server.service.chat_stream):
        await real(request, caller, sink)
        raise UnavailableError("gone")

    monkeypatch.setattr(server.service, "chat_stream", then_fail)
    *_, last, failure = events(server.post(stream=True, max_tokens=2))
    assert (last["choices"][0]["finish_reason"], failure["error"]["message"]) == ("length", "gone")


@pytest.mark.parametrize("error", [StopIteration, type("PanicException", (BaseException,), {})])
def test_any_failure_to_make_a_chunk_harms_no_other_call(server, error):
    with (
        patch.object(Choice, "feed", Mock(side_effect=error)),
        pytest.raises(InternalError, match="see request"),
    ):
        server.client.chat(HI, timeout=10)
    assert server.client.chat(HI, max_tokens=2, timeout=10).finish_reason == "length"


def test_refused_requests_are_freed_at_once():
    """The server collects garbage rarely, so a cycle would keep all 200 MB."""
    messages = [user("x" * 10**6)]
    with scripted_server() as server, Client(server.target) as client, httpx.Client() as http:
        before = server.memory_mb()
        for _ in range(100):
            with pytest.raises(InvalidRequestError):
                client.chat(messages, top_p=7)
            response = http.post(server.url + CHAT, json={"messages": messages, "top_p": 7})
            assert response.status_code == 400
        assert server.memory_mb() - before < 60


def test_a_full_server_refuses_at_once_and_still_tokenizes(start):
    server = start(max_sequences=2)
    server.engine.script = [HANG]
    with server.client.chat_stream(HI, n=2):
        server.wait_until_busy(2)
        with pytest.raises(OverloadedError) as caught:
            server.client.chat(HI)
        response = server.post()
        assert caught.value.retry_after == 1
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.metric("tokenwire_queued_sequences") == 2
        assert (server.client.count("the"), server.status()) == (1, 200)
    assert_idle(server)


def test_a_huge_text_holds_up_neither_health_nor_other_calls(server, monkeypatch):
    encode, entered, release = server.tokenizer.encode, threading.Event(), threading.Event()

    def held(text, **switches):
        if len(text) > 60_000:
            entered.set()
            assert release.wait(30)
        return encode(text, **switches)

    monkeypatch.setattr(server.tokenizer, "encode", held)
    with ThreadPoolExecutor(3) as pool:
        counts = [pool.submit(server.client.count, " the" * 750_000) for _ in range(3)]
        assert entered.wait(30)
        assert server.status() == 200
        assert server.client.count(" the" * 5000, timeout=10) == 5000
        assert server.client.chat(HI, max_tokens=3, timeout=10).usage.completion_tokens == 3
        release.set()
        assert [count.result() for count in counts] == [750_000] * 3


def test_only_a_short_chat_is_rendered_on_the_event_loop(server, monkeypatch):
    render, threads = server.model.renderer.render, []

    def watched(*arguments):
        threads.append(threading.current_thread().name.startswith("tokenize"))
        return render(*arguments)

    monkeypatch.setattr(server.model.renderer, "render", watched)
    for text in (" information" * 4000, "Hi", " information" * 4000):
        server.client.chat([{"role": "user", "content": text}], max_tokens=1)
    assert threads == [True, False, True]


def test_an_ended_call_is_freed_without_a_collection(server):
    with no_more_of(ChatPlan):
        server.client.chat(HI, max_tokens=5)
        server.post(max_tokens=5, stream=True).raise_for_status()
        assert len(list(server.client.chat_many([HI], max_tokens=5))) == 1
        with server.http.stream("POST", CHAT, json={"messages": HI, "stream": True}) as left:
            assert len(list(islice(left.iter_lines(), 20))) == 20
        assert_idle(server)
