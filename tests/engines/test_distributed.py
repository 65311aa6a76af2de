"""vLLM's own parallelism on CPU ranks over loopback. The expected reply was recorded from one."""

import signal

import pytest

from harness.processes import BIN, Process, free_port, wait_for
from tests.support import checkpoints, parity
from tests.support.commands import (
    VLLM_FLAGS,
    engine_core_of,
    is_alive,
    real_server,
    vllm_environment,
)
from tests.support.server import HI
from tokenwire import Client, UnavailableError

pytestmark = pytest.mark.vllm_cpu
CASE = parity.cases("tiny-mistral")["chat-plain"]


def assert_replies_as_one_rank(llm):
    reply = llm.chat(CASE["body"]["messages"], temperature=0, max_tokens=6, n=32)
    texts = {choice.message.content for choice in reply.response.choices}
    assert texts == {CASE["expect"]["choices"][0]["text"]}


@pytest.mark.parametrize("flags", ["-tp 2", "-dp 2 --api-server-count 2"])
def test_two_ranks_serve_and_outlast_a_signal_to_them_all(flags):
    with (
        real_server(
            "vllm", checkpoints.tiny_mistral(), *flags.split(), several_ranks=True
        ) as server,
        Client(server.target) as llm,
    ):
        tree = server.tree()
        rank = "Worker_TP" if "-tp" in flags else "EngineCore_DP"
        assert sum(rank in " ".join(process.cmdline()) for process in tree) == 2
        assert_replies_as_one_rank(llm)
        stream = llm.chat_stream(HI, max_tokens=100, ignore_eos=True)
        for number, _ in enumerate(stream):
            if not number:
                for process in tree:
                    process.send_signal(signal.SIGTERM)
        assert stream.reply().usage.completion_tokens == 100
        assert server.popen.wait(60) == 0
        wait_for(lambda: not any(map(is_alive, tree)), "the workers to end")


@pytest.mark.ends_server
def test_a_shared_engine_reports_each_step_and_its_death_ends_a_drain(tiny_server):
    server = tiny_server
    with Client(server.target, max_retries=0, timeout=60) as llm:
        tree, core = server.tree(), engine_core_of(server)
        chunks = iter(llm.chat_stream(HI, max_tokens=2000, ignore_eos=True))
        next(chunks)
        # This figure comes from the engine's own statistics, which the stall check relies on.
        wait_for(lambda: server.metric("vllm:num_requests_running") == 1, "statistics", seconds=5)
        server.popen.terminate()
        wait_for(lambda: "Draining 1 open calls" in server.output, "the drain")
        core.kill()
        with pytest.raises(UnavailableError):
            list(chunks)
        assert server.popen.wait(60) == 1
        wait_for(lambda: not any(map(is_alive, tree)), "every process to end")


def test_a_headless_node_serves_the_second_data_parallel_rank():
    flags = ["--data-parallel-size", 2, "--data-parallel-size-local", 1]
    flags += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", free_port()]
    command = [BIN / "tokenwire", "serve", checkpoints.tiny_mistral(), "--dtype", "float32", "--"]
    command += [*VLLM_FLAGS, *flags, "--headless", "--data-parallel-start-rank", 1]
    with (
        Process(*command, env=vllm_environment(several_ranks=True)) as second,
        real_server("vllm", checkpoints.tiny_mistral(), flags=flags, several_ranks=True) as first,
        Client(first.target) as llm,
    ):
        assert_replies_as_one_rank(llm)
        for rank in "01":
            assert first.metric("vllm:generation_tokens_total", engine=rank) > 0
        # A server that is killed outright must not leave its engine holding a device.
        core = engine_core_of(first)
        tree = first.tree() + second.tree()
        first.popen.kill()
        second.popen.terminate()
        try:
            wait_for(lambda: not is_alive(core), "the orphaned engine to end", seconds=60)
            assert second.popen.wait(60) == 0
        finally:
            for process in filter(is_alive, tree):
                process.kill()
