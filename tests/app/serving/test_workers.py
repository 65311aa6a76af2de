"""Two workers look like one server. tests/vllm and tests/engines run them on a shared engine."""

import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.processes import Tokenwire, wait_for
from tests.support import files
from tests.support.commands import is_alive, refusal, scripted_server, workers_of
from tests.support.server import CHAT, HI, RESPONSES, assert_idle, run
from tokenwire import Admin, AsyncClient, Client, OverloadedError, UnavailableError
from tokenwire.errors import InvalidRequestError

BUDGET_MIB = 64


@pytest.fixture(scope="module")
def server():
    limits = ("--max-sequences", 6, "--memory-budget-mib", BUDGET_MIB)
    with scripted_server("--workers", 2, "--admin-key", "root", *limits) as server:
        yield server


def on_both(server):
    """A client whose calls alternate between the workers."""
    llm = Client(server.target, connections=24, max_retries=0, timeout=60)
    llm.get_model()
    wait_for(lambda: len(llm._connection()._by_worker) == 2, "the workers to be known")
    wait_for(lambda: all(line.worker in ("0", "1") for line in llm._connection().all), "all lines")
    return llm


@pytest.fixture
def llm(server):
    with on_both(server) as client:
        yield client
    assert_idle(server)


def test_a_clients_calls_are_spread_evenly_however_its_connections_fall(server, llm):
    lines = llm._connection()
    assert Counter(lines.next().worker for _ in range(100)) == {"0": 50, "1": 50}

    async def workers_in_turn():
        async with AsyncClient(server.target, connections=24) as client:
            while any(line.worker is line for line in client._connection().all):
                await client.get_model()
            return Counter(client._connection().next().worker for _ in range(100))

    assert run(workers_in_turn()) == {"0": 50, "1": 50}


def test_a_client_can_open_connections_until_it_reaches_every_worker(server):
    for _ in range(8):  # Chance alone would do it in half the tries.
        with Client(server.target, connections="auto") as llm:
            llm.get_model()
            lines = llm._connection()
            wait_for(lambda lines=lines: {"0", "1"} <= {line.worker for line in lines.all}, "both")


def test_a_separate_gateway_uses_every_worker(server):
    def seconds():
        return [sum(worker.cpu_times()[:2]) for worker in workers_of(server)]

    with Tokenwire("gateway", "--target", server.target) as gateway, httpx.Client() as http:
        wait_for(lambda: gateway.status() == 200, "the gateway")
        before = seconds()
        for number in range(40):
            body = {"prompt": f"{number} the fog rolls in. " * 5000}
            http.post(f"{gateway.url}/tokenize", json=body).raise_for_status()
    used = [now - earlier for now, earlier in zip(seconds(), before, strict=True)]
    assert min(used) > max(used) / 4


def test_metrics_and_the_load_add_up(server, llm):
    before = server.metric("tokenwire_tokens_total", kind="completion")
    calls = server.metric("tokenwire_time_to_first_token_seconds_count")
    for _ in range(4):
        llm.chat(HI, max_tokens=5)
    with llm.chat_stream(HI), llm.chat_stream(HI):
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 2, "both streams")
        for _ in range(8):  # Each goes to whichever worker the kernel picks.
            assert server.metric("tokenwire_tokens_total", kind="completion") == before + 20
            assert httpx.get(f"{server.url}/load").json() == {"server_load": 2}
        assert server.metric("tokenwire_time_to_first_token_seconds_count") == calls + 6
    assert server.metric("tokenwire_ready") == 1
    assert server.metric("tokenwire_memory_budget_bytes") == BUDGET_MIB << 20


def test_the_limit_on_sequences_is_for_all_workers_together(server, llm):
    with llm.chat_stream(HI, n=3), llm.chat_stream(HI, n=3):
        wait_for(lambda: server.metric("tokenwire_sequences") == 6, "a full server")
        for _ in range(2):
            with pytest.raises(OverloadedError, match="6 of 6"):
                llm.chat(HI, max_tokens=1)


def test_a_call_waits_for_memory_that_another_worker_holds(server, llm):
    large = {"max_tokens": 1000, "n": 3, "logprobs": True, "top_logprobs": 20, "timeout": 3}
    with ThreadPoolExecutor(2) as pool:
        pool.submit(llm.chat, HI, **large)  # It keeps 20 MB for its reply, until it times out.
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 3, "the first call")
        waiting = pool.submit(llm.tokenize, "word " * 600_000)
        wait_for(lambda: server.metric("tokenwire_memory_waiting_calls") == 1, "the wait")
        assert waiting.result().count > 600_000


def test_a_pause_and_a_version_reach_every_worker(server, llm):
    with Admin(server.target, api_key="root", connections=24) as admin:
        admin.pause()
        assert {llm.get_model().pause_reason for _ in "12"} == {"an admin paused the engine"}
        streams = [llm.chat_stream(HI, max_tokens=1) for _ in "12"]
        wait_for(lambda: server.metric("tokenwire_queued_sequences") == 2, "both to be held")
        assert server.metric("tokenwire_paused") == 1
        admin.update_weights("folder", "two")
        admin.resume()
        assert [stream.reply().weights_version for stream in streams] == ["two"] * 2
        for _ in range(4):
            with pytest.raises(InvalidRequestError, match="path: does not fit"):
                admin.update_weights("unfit")
        with pytest.raises(Exception, match="the disk went away"):
            admin.update_weights("broken")
        assert {server.status() for _ in range(12)} == {503}
        admin.update_weights("folder")
        assert {server.status() for _ in range(12)} == {200}


def test_every_worker_finds_a_stored_response(server):
    first = httpx.post(server.url + RESPONSES, json={"input": "Hi", "max_output_tokens": 1}).json()
    path = f"{server.url}{RESPONSES}/{first['id']}"
    assert [httpx.get(path).json() for _ in range(12)] == [first] * 12
    assert httpx.delete(path).is_success
    assert {httpx.get(path).status_code for _ in range(12)} == {404}


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port"])
def test_another_server_cannot_take_a_share_of_the_ports(server, flag):
    port = (server.url if flag == "--http-port" else server.target).rpartition(":")[2]
    line = refusal("serve", files.qwen_folder(), "--engine", "none", "--workers", 2, flag, port)
    assert f"Choose another with {flag}" in line


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (("--engine", "none", "--chat-template", "{% if %}"), "The chat template has an error"),
        (("--engine", "torch"), "the torch engine cannot be shared"),
    ],
)
def test_a_failed_start_ends_with_one_line(options, problem):
    assert problem in refusal("serve", files.qwen_folder(), "--workers", 2, *options)


@pytest.mark.parametrize(("index", "sent"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_lost_worker_fails_only_its_own_calls_and_ends_the_server(index, sent):
    with scripted_server("--workers", 2, "--stall-timeout", 5) as server, on_both(server) as llm:
        length = 200 if sent == signal.SIGKILL else 1500
        streams = [llm.chat_stream(HI, max_tokens=length) for _ in "12"]
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 2, "both streams")
        family = server.tree()
        workers_of(server)[index].send_signal(sent)
        wait_for(lambda: f"Worker {index}" in server.output, "the supervisor to notice")
        wait_for(lambda: server.status() == 503, "unreadiness")
        assert httpx.post(server.url + CHAT, json={"messages": HI}).status_code == 503
        server.popen.terminate()  # As a first signal, it must not cut the drain short.
        outcomes = set()
        for stream in streams:
            try:
                outcomes.add(stream.reply().usage.completion_tokens)
            except UnavailableError:
                outcomes.add("lost")
        assert outcomes == {length, "lost"}
        assert server.popen.wait(20) == 1
        assert server.output.splitlines()[-1].startswith(f"tokenwire: Worker {index} ")
        wait_for(lambda: not any(map(is_alive, family)), "every process to end")


def test_a_signal_to_every_process_counts_once():
    with scripted_server("--workers", 2) as server, on_both(server) as llm:
        streams = [llm.chat_stream(HI, max_tokens=length) for length in (50, 200)]
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 2, "both streams")
        for process in server.tree():
            process.send_signal(signal.SIGINT)
        assert [stream.reply().usage.completion_tokens for stream in streams] == [50, 200]
        assert server.popen.wait(20) == 0


def test_no_worker_outlives_a_killed_supervisor():
    with scripted_server("--workers", 2) as server:
        workers = workers_of(server)
        server.popen.kill()
        wait_for(lambda: not any(map(is_alive, workers)), "the workers to end")
