"""Settings that gRPC cannot carry as they are, and clients that move to another process or loop."""

import asyncio
import copy
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import grpc
import pytest

from harness.processes import wait_for
from tests.support.scripted import HANG
from tests.support.server import HI, run
from tokenwire import Admin, AsyncAdmin, AsyncClient, AuthenticationError, Client

KINDS = [Client, AsyncClient, Admin, AsyncAdmin]


def ask(llm, **options):
    """A unary call and a stream on either client, which is then closed."""
    if isinstance(llm, Client):
        with llm:
            stream = llm.chat_stream(HI, max_tokens=1, **options)
            return llm.count("the", **options), stream.reply().finish_reason

    async def both():
        async with llm:
            stream = llm.chat_stream(HI, max_tokens=1, **options)
            return await llm.count("the", **options), (await stream.reply()).finish_reason

    return run(both())


ANSWERED = (1, "length")


@pytest.fixture(params=[Client, AsyncClient])
def kind(request):
    return request.param


def test_a_key_may_come_from_a_file(start, kind):
    server = start(api_keys=["sesame-42"])
    for key in ("sesame-42\n", " \tsesame-42\r\n", b"sesame-42\n"):
        assert ask(kind(server.target, api_key=key)) == ANSWERED
    with pytest.raises(AuthenticationError):
        ask(kind(server.target, api_key="\n"))


@pytest.mark.parametrize("key", ["secret\nmore", "secrét", "\ufeffsecret"])
def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(key):
    for kind in KINDS:
        with pytest.raises(ValueError, match="api_key") as caught:
            kind(api_key=key)
        assert "secr" not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("x-user", value) for value in ("secret Zoë", "secret\n", b"secret\xff", ["secret"], 7)),
        *((key, "secret") for key in ("x user", "x-zoë", "", ":path", "x-trace-bin", 7)),
    ],
)
def test_bad_metadata_is_refused_by_its_key(server, kind, key, value):
    for attempt in (
        lambda: kind(server.target, metadata={key: value}),
        lambda: ask(kind(server.target), metadata={key: value}),
    ):
        with pytest.raises(ValueError, match="metadata") as caught:
            attempt()
        assert repr(key) in str(caught.value)
        assert "secret" not in str(caught.value)
    assert not server.engine.jobs


def test_all_that_grpc_carries_is_taken(server, kind):
    metadata = {"X-User": "Zoe ~1", "x_a.b": b"bytes", "x-empty": "", "x-trace-bin": b"\xff\0"}
    assert ask(kind(server.target, metadata=metadata), metadata=metadata) == ANSWERED


@pytest.mark.parametrize("seconds", [float("inf"), sys.maxsize, 10**400, 8e9, 9e8], ids=range(5))
def test_an_endless_timeout_is_none(server, kind, seconds):
    assert ask(kind(server.target, timeout=seconds)) == ANSWERED
    assert ask(kind(server.target, timeout=0), timeout=seconds) == ANSWERED


@pytest.mark.parametrize("timeout", [float("nan"), "30"])
def test_a_timeout_that_is_no_number_is_refused(server, kind, timeout):
    with pytest.raises(ValueError, match="timeout must be"):
        kind(server.target, timeout=timeout)
    with pytest.raises(ValueError, match="timeout must be"):
        ask(kind(server.target), timeout=timeout)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda llm: pickle.loads(pickle.dumps(llm))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_copy_has_the_settings_and_its_own_connection(start, kind, duplicate):
    llm = kind(start(api_keys=["sesame"]).target, api_key="sesame", connections=2)
    assert ask(duplicate(llm)) == ANSWERED
    assert ask(llm) == ANSWERED
    assert ask(duplicate(llm)) == ANSWERED


def test_a_client_goes_to_a_process_pool_and_its_reply_comes_back(server):
    server.say("the end")
    assert server.client.chat(HI).text == "the end"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(server.client.chat, HI).result(60).text == "the end"


@pytest.mark.parametrize("kind", KINDS)
def test_credentials_can_be_copied_but_not_pickled(kind):
    llm = kind(credentials=grpc.ssl_channel_credentials())
    assert type(copy.deepcopy(llm)) is type(copy.copy(llm)) is kind
    with pytest.raises(TypeError, match="with credentials cannot be pickled"):
        pickle.dumps(llm)
    assert type(pickle.loads(pickle.dumps(kind()))) is kind


def test_an_async_client_serves_two_open_loops(server):
    llm = AsyncClient(server.target, connections=2)

    def in_other_loops():
        with asyncio.Runner() as first, asyncio.Runner() as second:
            return [runner.run(llm.count("the")) for runner in (first, second, first)]

    assert run(llm.count("the")) == 1
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(in_other_loops).result(60) == [1, 1, 1]
    assert ask(llm) == ANSWERED


def test_closing_an_async_client_ends_its_calls_in_another_loop(server):
    server.engine.script = [HANG]
    llm = AsyncClient(server.target)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(asyncio.run, llm.chat(HI, timeout=30))
        server.wait_until_busy()
        run(llm.close())
        assert isinstance(call.exception(10), asyncio.CancelledError)
    wait_for(lambda: not server.engine.active_jobs, "the abort", seconds=5)
