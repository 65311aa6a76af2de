"""Clients that stop reading, and clients that send slowly."""

import json
import socket
import threading
from contextlib import contextmanager
from http.client import HTTPResponse
from unittest.mock import patch
from urllib.parse import urlsplit

import grpc
import pytest

from harness.processes import wait_for
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, assert_idle
from tokenwire import _calls
from tokenwire.wire.status import from_rpc_error
from tokenwire_server.rpc import receiving
from tokenwire_server.service.generation import slow_readers

SCORED = {"logprobs": True, "top_logprobs": 20}
FLOOD = [[5] * 30] * 200  # More than the transports' buffers take, with these logprobs.


def connect(server):
    connection, address = socket.socket(), urlsplit(server.url)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(20)
    connection.connect((address.hostname, address.port))
    return connection


def head(length):
    return f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {length}\r\n\r\n".encode()


@pytest.fixture(params=["grpc", "rest"])
def unread(request):
    """Opens a stream and reads nothing. Yields a function that reads it, and says how it ended."""

    @contextmanager
    def over_grpc(server, **options):
        def read():
            try:
                return [*rpc][-1].stop_string
            except grpc.RpcError as failure:
                return repr(from_rpc_error(failure))

        with grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)]) as channel:
            stub = type(server.client.stubs.chat)(channel)
            rpc = stub.ChatStream(_calls.chat(HI, options).request)
            yield read

    @contextmanager
    def over_rest(server, **options):
        def read():
            (response := HTTPResponse(connection)).begin()
            return response.read()[-1000:].decode()

        body = json.dumps({"messages": HI, "stream": True, **options}).encode()
        with connect(server) as connection:
            connection.sendall(head(len(body)) + body)
            yield read

    return over_grpc if request.param == "grpc" else over_rest


def flooding(start, script, **options):
    server = start(context_length=10**7, **options)
    server.engine.script, server.engine.waits_for_reader = script, False
    return server


def test_a_client_that_stops_reading_holds_a_bounded_backlog(start, unread):
    server = flooding(start, [*FLOOD * 2, HANG])
    with patch.object(slow_readers, "MAX_BYTES", 4 << 20), unread(server, **SCORED) as read:
        wait_for(lambda: server.engine.jobs, "the job to start")
        wait_for(lambda: not server.engine.active_jobs, "the job to be aborted")
        assert_idle(server)
        assert "its reader fell 4 MiB behind" in read()
    assert server.metric("tokenwire_calls_total", status="ABORTED") == 1


def test_a_client_that_stays_away_is_cut_off(start, unread):
    server = flooding(start, [*FLOOD, HANG], client_timeout=3)
    with unread(server, **SCORED) as read:
        wait_for(lambda: server.engine.jobs, "the job to start")
        wait_for(lambda: not server.engine.active_jobs, "the job to be aborted")
        assert "its reader took nothing for 3 seconds" in read()
    assert_idle(server)


def test_a_stop_string_ends_a_generation_that_nobody_reads(start, unread):
    server = flooding(start, [])
    server.engine.script = [*FLOOD, server.ids("Halt"), HANG]
    with unread(server, stop="Halt", **SCORED) as read:
        wait_for(lambda: server.engine.jobs, "the job to start")
        wait_for(lambda: not server.metric("tokenwire_sequences"), "its place to be free")
        assert (server.engine.active_jobs, server.metric("tokenwire_active_calls")) == (0, 1)
        assert "Halt" in read()
    assert_idle(server)


@pytest.mark.parametrize("sent", [b"", b"POST /v1/ch", head(9)[:-2]])
def test_a_connection_whose_headers_do_not_come_is_closed(start, sent):
    with connect(start(client_timeout=0.2)) as connection:
        connection.sendall(sent)
        assert connection.recv(100) == b""


@pytest.mark.parametrize("earlier", [b"", head(2) + b"{}"])
def test_headers_without_end_are_refused(server, earlier):
    with connect(server) as connection, pytest.raises(ConnectionError):
        connection.sendall(earlier + b"GET / HTTP/1.1\r\na: " + b"a" * (32 << 20))


def test_a_body_counts_while_it_comes_and_has_a_deadline(start):
    server = start(client_timeout=1)
    with connect(server) as connection:
        connection.sendall(head(10**6) + b" " * 100_000)
        wait_for(lambda: server.service.budget.used > 100_000, "the body to count")
        assert connection.recv(1000).startswith(b"HTTP/1.1 408")
    assert_idle(server)


def test_a_grpc_request_counts_while_it_comes_and_has_a_deadline(start):
    server, over = start(client_timeout=0.2), threading.Event()
    with patch.object(receiving, "_SLOW_SECONDS", 0.05):
        method = server.client.channel.stream_unary("/tokenwire.v1.ChatService/Chat")
        rpc = method.future(iter(over.wait, True))
        wait_for(lambda: server.service.budget.used > 32 << 20, "the request to count")
        assert "did not arrive within 1 seconds" in rpc.details()
    over.set()
    assert_idle(server)
