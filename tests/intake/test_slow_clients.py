"""Clients that stop reading, and clients that send slowly."""

import asyncio
import json
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from itertools import chain, repeat
from unittest.mock import patch

import grpc
import pytest

from harness.processes import wait_for
from tests.support.commands import scripted_server
from tests.support.raw_http import connect, head
from tests.support.scripted import HANG
from tests.support.server import HI, assert_idle, run
from tokenwire import _calls
from tokenwire.wire.status import from_rpc_error
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.service.generation import slow_readers

GRPC_CHAT = "/tokenwire.v1.ChatService/Chat"
SCORED = {"logprobs": True, "top_logprobs": 20}
FLOOD = [[5] * 30] * 200  # More than the transports' buffers take, with these logprobs.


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


def test_steps_that_nobody_reads_share_parts(start, unread):
    """A part for each token takes far more memory than is counted for it."""
    server, sizes, add = flooding(start, chain(FLOOD, repeat([6]))), [], slow_readers.Backlog.add
    server.engine.script_pace = 0.001

    def note(backlog, part, is_sent_next):
        if part.details.logprobs and part.details.logprobs[0].token_id == 6:
            sizes.append(len(part.details.logprobs))
        add(backlog, part, is_sent_next)

    with patch.object(slow_readers.Backlog, "add", note), unread(server, **SCORED):
        wait_for(lambda: len(sizes) >= 60, "the backlog to grow")
    assert sum(sizes[40:60]) > 60
    assert_idle(server)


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


def test_a_grpc_request_has_a_deadline(start):
    server, over = start(client_timeout=0.2), threading.Event()
    rpc = server.client.channel.stream_unary(GRPC_CHAT).future(iter(over.wait, True))
    assert "did not arrive within 1 seconds" in rpc.details()
    over.set()
    assert server.metric("tokenwire_calls_total", status="DEADLINE_EXCEEDED") == 1
    assert_idle(server)


def test_small_grpc_requests_on_a_slow_line_are_all_served(start):
    server = start(budget=Budget(256 << 20))
    request = _calls.chat(HI, {"max_tokens": 1}).request.SerializeToString()

    def late():
        time.sleep(3)
        yield request

    method = server.client.channel.stream_unary(GRPC_CHAT)
    rpcs = [method.future(late()) for _ in range(40)]
    assert {rpc.code() for rpc in rpcs} == {grpc.StatusCode.OK}


def test_large_grpc_requests_that_never_end_are_refused_once_they_fill_the_budget():
    with (
        scripted_server("--memory-budget-mib", 64) as server,
        relay(server.target, most_bytes=20 << 20) as target,
        ExitStack() as stack,
    ):
        options = [("grpc.use_local_subchannel_pool", 1)]
        channels = [stack.enter_context(grpc.insecure_channel(target, options)) for _ in range(8)]
        rpcs = [channel.unary_unary(GRPC_CHAT).future(bytes(30 << 20)) for channel in channels]
        wait_for(lambda: sum(rpc.done() for rpc in rpcs) >= 5, "the refusals")
        assert {rpc.code().name for rpc in rpcs if rpc.done()} == {"RESOURCE_EXHAUSTED"}


@contextmanager
def relay(target, most_bytes):
    """Passes on only so many bytes of each connection to the target, and all that it answers."""
    host, port = target.split(":")

    async def copy(reader, writer, left):
        with suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data[: max(left, 0)])
                left -= len(data)
        writer.close()

    async def connect(reader, writer):
        answers, requests = await asyncio.open_connection(host, port)
        await asyncio.gather(copy(reader, requests, most_bytes), copy(answers, writer, 1 << 30))

    async def close():
        listener.close()

    listener = run(asyncio.start_server(connect, "127.0.0.1", 0))
    try:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        run(close())


def test_a_slow_but_steady_reader_is_not_taken_for_one_that_has_stopped(start):
    server = flooding(start, [*FLOOD, HANG], client_timeout=2)
    body = json.dumps({"messages": HI, "stream": True, **SCORED}).encode()
    with connect(server) as connection:
        connection.sendall(head(len(body)) + body)
        for _ in range(200):  # About 150 kB a second, for 5 seconds.
            assert connection.recv(4096)
            time.sleep(0.025)
        assert server.engine.active_jobs == 1


def test_only_a_few_probes_may_be_arriving_since_they_need_no_key(server):
    over, check = threading.Event(), "/grpc.health.v1.Health/Check"
    rpcs = [
        server.client.channel.stream_unary(check).future(iter(over.wait, True)) for _ in range(9)
    ]
    wait_for(lambda: sum(rpc.done() for rpc in rpcs) == 5, "the oldest to be refused")
    assert server.client.channel.unary_unary(check)(b"") == b"\x08\x01"  # SERVING
    over.set()
