"""What HTTP clients and proxies send besides one plain request after another."""

import json
import re
from contextlib import ExitStack, suppress
from unittest.mock import patch

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.processes import Tokenwire, wait_for
from tests.support import files
from tests.support.commands import SCRIPTED, scripted_server
from tests.support.raw_http import chat_request, connect, head, response_on, until_closed
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, Server, assert_idle, load
from tokenwire_server.gateway.http import protocol

HEALTH = b"GET /health HTTP/1.1\r\nhost: x\r\n\r\n"
LAST = b"GET /health HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"
TO_HTTP2 = ("connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AAMAAABk")
CHUNKED = b"POST /tokenize HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n"


@pytest.fixture(scope="module")
def shared():
    server = Server(load(files.qwen_folder()))
    yield server
    server.close()


def tokenize_request(words, headers, is_chunked):
    body = b'{"prompt":\r\n\r\n"%b"}' % (b" the" * words)
    if not is_chunked:
        return head(len(body), *headers, path="/tokenize") + body
    lines = "".join(f"{header}\r\n" for header in headers).encode()
    return b"%b%b\r\n%x\r\n%b\r\n0\r\nsum: 1\r\n\r\n" % (CHUNKED, lines, len(body), body)


REQUESTS = st.tuples(
    st.sampled_from([1, 2, 200, 5000, 30_000]),
    st.sampled_from([(), TO_HTTP2, ("connection: upgrade", "upgrade: websocket")]),
    st.booleans(),
)


@settings(max_examples=40)
@given(st.lists(REQUESTS, min_size=1, max_size=5), st.lists(st.integers(1, 400), max_size=5))
def test_requests_are_answered_in_order_however_they_are_framed_and_cut(shared, requests, cuts):
    data = b"".join(tokenize_request(*request) for request in requests) + LAST
    with connect(shared, buffer=1 << 20) as connection:
        for cut in cuts:
            connection.sendall(data[:cut])
            data = data[cut:]
        connection.sendall(data)
        counts = re.findall(rb'"count":(\d+)', until_closed(connection))
    assert list(map(int, counts)) == [words for words, _, _ in requests]


def test_a_stream_over_http_1_0_is_plain_and_ends_with_its_connection(server):
    with connect(server) as connection:
        connection.sendall(chat_request(version="1.0", stream=True, max_tokens=5))
        headers, _, body = until_closed(connection).partition(b"\r\n\r\n")
    assert b"chunked" not in headers
    *events, done, rest = body.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    assert all(json.loads(event.removeprefix(b"data: "))["choices"] for event in events)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("behind", [HEALTH, HEALTH * 100, chat_request()], ids=len)
def test_a_chat_is_aborted_if_its_caller_leaves_with_requests_behind_it(server, together, behind):
    server.engine.script = [HANG]
    with connect(server) as connection:
        connection.sendall(chat_request() + behind * together)
        server.wait_until_busy()
        connection.sendall(behind * (not together))
    assert_idle(server)


@pytest.mark.parametrize(
    ("first", "repeated"),
    [
        (b"", HEALTH),
        (b"", head(2) + b"{}"),
        (CHUNKED + b"\r\n0\r\n", b"a: " + b"b" * 60 + b"\r\n"),
        (CHUNKED + b"\r\n0\r\na: ", b"b" * 64),
    ],
    ids=["probes", "posts", "trailers", "one trailer"],
)
def test_a_connection_with_no_key_takes_little_memory_whatever_it_sends(guarded, first, repeated):
    before = guarded.memory_mb()
    with connect(guarded) as connection:
        connection.settimeout(2)
        with suppress(TimeoutError, ConnectionError):
            connection.sendall(first + repeated * ((60 << 20) // len(repeated)))
        assert guarded.memory_mb() - before < 20
    assert guarded.status() == 200


@pytest.fixture(scope="module")
def guarded():
    with scripted_server("--api-key", "key", "--admin-key", "root") as server:
        yield server


def test_unfinished_headers_have_one_bound_on_all_connections_together(server):
    with patch.object(protocol, "MAX_UNCLAIMED_BYTES", 1 << 20), ExitStack() as stack:
        connections = [stack.enter_context(connect(server)) for _ in range(5)]
        for connection in connections:
            connection.sendall(LAST[:-2] + b"a: " + b"b" * 300_000)
            assert server.status() == 200
        with suppress(ConnectionResetError):
            assert connections[0].recv(1) == b""
        connections[-1].sendall(b"\r\n\r\n")
        assert response_on(connections[-1]).status == 200


@pytest.mark.parametrize(("path", "key"), [(CHAT, "key"), ("/update_weights", "root")])
def test_uploads_with_no_key_take_nothing_from_a_separate_gateway(guarded, path, key):
    command = "gateway", "--target", guarded.target, "--memory-budget-mib", 64
    with Tokenwire(*command) as gateway, ExitStack() as stack:
        wait_for(lambda: gateway.status() == 200, "the gateway")
        for _ in range(33):
            connection = stack.enter_context(connect(gateway))
            connection.sendall(head(3 << 20, path=path) + b" " * (2 << 20))
            assert response_on(connection).status == 401
        body = json.dumps({"messages": HI, "max_tokens": 1, "update_info": {}}) + " " * (1 << 20)
        headers = {"authorization": f"Bearer {key}"}
        response = httpx.post(gateway.url + path, content=body, headers=headers)
        assert "choices" in response.text or "a transfer that has begun" in response.text


def test_a_body_that_was_refused_before_it_was_sent_ends_its_connection(guarded):
    with connect(guarded) as connection:
        connection.sendall(head(100, "expect: 100-continue"))
        assert until_closed(connection).startswith(b"HTTP/1.1 401")


def test_a_body_that_was_asked_for_keeps_its_connection(server):
    request, _, body = chat_request("expect: 100-continue", max_tokens=1).partition(b"\r\n\r\n")
    with connect(server) as connection:
        connection.sendall(request + b"\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(body + LAST)
        assert until_closed(connection).count(b"HTTP/1.1 200") == 2


def test_a_server_that_is_nearly_out_of_files_refuses_by_name():
    program = "sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", *SCRIPTED
    command = "serve", files.qwen_folder(), "--engine", "none"
    with Tokenwire(*command, program=program) as server, ExitStack() as stack:
        for _ in range(136):  # Just past two thirds of the limit. An idle server has some 50 open.
            stack.enter_context(connect(server))
        refused = httpx.post(server.url + CHAT, json={"messages": HI})
        assert (refused.status_code, server.status()) == (429, 200)
        assert "open files" in refused.text
