"""Two replicas, behind the client's own round robin and behind deploy/haproxy.cfg."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from harness.processes import ROOT, Endpoint, Process, free_port, wait_for
from tests.support import files, programs
from tests.support.commands import scripted_server
from tests.support.server import HI
from tokenwire import ChatReply, Client, TokenwireError

WORKERS = 8


@pytest.fixture
def replicas():
    with scripted_server("--drain-delay", 2) as one, scripted_server("--drain-delay", 2) as two:
        yield one, two


@contextmanager
def haproxy(one, two):
    proxy, text = Endpoint(), (ROOT / "deploy/haproxy.cfg").read_text()
    proxy.target, proxy.url = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
    for grpc, rest, actual in (
        ("127.0.0.1:50050", "127.0.0.1:8080", proxy),
        ("10.0.0.1:50051", "10.0.0.1:8000", one),
        ("10.0.0.2:50051", "10.0.0.2:8000", two),
    ):
        text = text.replace(grpc, actual.target).replace(rest, actual.url.removeprefix("http://"))
    assert "10.0.0." not in text
    config = files.new_folder({"haproxy.cfg": text}) / "haproxy.cfg"
    with Process(programs.find("haproxy"), "-db", "-f", config) as process:
        process.wait_until(lambda: proxy.status() == 200, "HAProxy")
        yield proxy


@pytest.fixture(params=["client", pytest.param("haproxy", marks=pytest.mark.programs)])
def llm(request, replicas):
    if request.param == "client":
        with Client("ipv4:" + ",".join(replica.target for replica in replicas)) as client:
            yield client
    else:
        with haproxy(*replicas) as proxy, Client(proxy.target) as client:
            yield client


@contextmanager
def under_load(llm, replicas):
    """Yields the list of failures once both replicas are serving."""
    failures, done = [], threading.Event()

    def work():
        while not done.is_set():
            try:
                assert llm.chat_stream(HI, max_tokens=10).reply().usage.completion_tokens == 10
            except TokenwireError as error:
                failures.append(error)

    with ThreadPoolExecutor(WORKERS) as pool:
        workers = [pool.submit(work) for _ in range(WORKERS)]
        try:
            for replica in replicas:
                serve_more(replica)
            yield failures
        finally:
            done.set()
        for worker in workers:
            worker.result()


def served(replica):
    return replica.metric("tokenwire_tokens_total", kind="completion")


def serve_more(replica):
    goal = served(replica) + 500
    wait_for(lambda: served(replica) >= goal, "50 more calls")


def test_no_call_fails_when_a_replica_drains(llm, replicas):
    with under_load(llm, replicas) as failures:
        replicas[0].popen.terminate()
        assert replicas[0].popen.wait(30) == 0
        serve_more(replicas[1])
    assert failures == []


def test_only_its_open_calls_fail_when_a_replica_is_killed(llm, replicas):
    with under_load(llm, replicas) as failures:
        replicas[0].popen.kill()
        serve_more(replicas[1])
        open_calls = len(failures)
        serve_more(replicas[1])
    assert len(failures) == open_calls <= WORKERS


@pytest.mark.programs
@pytest.mark.parametrize("header", ["x-session-id", "x-conversation-id"])
def test_a_header_keeps_a_conversation_on_one_replica(replicas, header):
    with haproxy(*replicas) as proxy, Client(proxy.target) as llm:
        chosen = set()
        for conversation in range(16):
            before = served(replicas[0])
            for _ in range(4):
                llm.chat(HI, max_tokens=1, metadata={header: f"chat-{conversation}"})
            chosen.add(served(replicas[0]) - before)
    assert chosen == {0, 4}


def test_shared_streams_spread_their_calls_and_lose_none_to_a_drain(llm, replicas):
    stop = threading.Event()

    def items():
        while not stop.is_set():
            yield HI

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(list, llm.chat_many(items(), max_tokens=10, concurrency=32))
        try:
            for replica in replicas:
                serve_more(replica)
            before = list(map(served, replicas))
            for _ in range(4):
                serve_more(replicas[0])
            first, second = (served(one) - old for one, old in zip(replicas, before, strict=True))
            assert 0.5 < first / second < 2
            replicas[0].popen.terminate()
            assert replicas[0].popen.wait(30) == 0
            serve_more(replicas[1])
        finally:
            stop.set()
    assert {type(result) for result in results.result()} == {ChatReply}
