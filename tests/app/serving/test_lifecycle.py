"""Health and drain, on real processes."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness.processes import BIN, Endpoint, Process, Tokenwire, free_port, wait_for
from tests.support import files
from tests.support.commands import scripted_server
from tests.support.raw_http import chat_request, connect, response_on
from tests.support.server import CHAT, HI, begun, events
from tokenwire import Client, UnavailableError
from tokenwire.v1.chat_pb2 import ChatRequest, ChatResponse
from tokenwire.v1.chat_pb2_grpc import ChatServiceStub
from tokenwire.v1.model_pb2 import GetModelRequest
from tokenwire.v1.model_pb2_grpc import ModelServiceStub

SERVING, NOT_SERVING = HealthCheckResponse.SERVING, HealthCheckResponse.NOT_SERVING
ONE_OR_TWO_WORKERS = pytest.mark.parametrize("workers", [1, 2])


def test_a_server_is_live_but_not_ready_while_it_loads(tmp_path):
    os.mkfifo(template := tmp_path / "slow.jinja")  # Loading waits until this is written.
    server, ports = Endpoint(), (free_port(), free_port())
    server.url = f"http://127.0.0.1:{ports[1]}"
    command = ("serve", files.qwen_folder(), "--engine", "none", "--chat-template", template)
    with (
        Process(
            BIN / "tokenwire", *command, "--grpc-port", ports[0], "--http-port", ports[1]
        ) as process,
        grpc.insecure_channel(f"127.0.0.1:{ports[0]}") as channel,
    ):
        process.wait_until(lambda: server.status("/health/live") == 200, "liveness")
        health = HealthStub(channel)
        watch = health.Watch(HealthCheckRequest(), timeout=60)
        assert (server.status(), server.status("/v1/models")) == (503, 503)
        assert health.Check(HealthCheckRequest(service="liveness")).status == SERVING
        assert next(watch).status == NOT_SERVING
        template.write_text("{{ messages[0].content }}")
        assert next(watch).status == SERVING
        assert server.status() == 200
        process.popen.terminate()
        assert next(watch).status == NOT_SERVING


@ONE_OR_TWO_WORKERS
@pytest.mark.parametrize("grace", [20, 0.3])
def test_sigterm_refuses_new_calls_and_gives_open_ones_their_grace(grace, workers):
    body = {"messages": HI, "max_tokens": 300, "stream": True}
    with (
        scripted_server("--drain-grace", grace, "--workers", workers) as server,
        Client(server.target, max_retries=0) as llm,
        grpc.insecure_channel(server.target) as plain,
        ThreadPoolExecutor(2) as pool,
    ):
        over_grpc = pool.submit(llm.chat_stream(HI, max_tokens=300).reply)
        over_rest = pool.submit(httpx.post, server.url + CHAT, json=body, timeout=60)
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 2, "both streams")
        server.popen.send_signal(signal.SIGTERM)
        wait_for(lambda: server.status() != 200, "the drain")
        with pytest.raises(grpc.RpcError) as caught:
            ModelServiceStub(plain).GetModel(GetModelRequest())
        assert caught.value.code() is grpc.StatusCode.UNAVAILABLE
        if grace > 3:
            assert over_grpc.result().usage.completion_tokens == 300
            assert events(over_rest.result())[-1] == "[DONE]"
        else:
            with pytest.raises(UnavailableError, match="shutting down"):
                over_grpc.result()
            assert events(over_rest.result())[-1]["error"]["code"] == "unavailable"
        assert server.popen.wait(20) == 0
        assert "Traceback" not in server.output


@ONE_OR_TWO_WORKERS
def test_a_stall_needs_pending_work_and_ends_the_server_if_it_lasts(workers):
    with (
        scripted_server("--stall-timeout", 0.2, "--workers", workers, pace=600) as server,
        Client(server.target, timeout=30) as llm,
    ):
        time.sleep(1)
        assert server.status() == 200
        stream = llm.chat_stream(HI)
        wait_for(lambda: server.status() == 503, "the stall")
        with pytest.raises(UnavailableError):
            stream.reply()
        assert server.popen.wait(20) == 1
        assert "stopped making progress" in server.output.splitlines()[-1]


def test_a_silent_call_survives_pings_and_the_maximum_connection_age():
    pings = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with (
        scripted_server("--max-connection-age", 4, pace=7) as server,
        grpc.insecure_channel(server.target, pings) as channel,
    ):
        states = []
        channel.subscribe(states.append)
        reply = ChatServiceStub(channel).Chat(ChatRequest(messages=HI, sampling={"max_tokens": 1}))
        assert reply.usage.completion_tokens == 1
        assert (
            grpc.ChannelConnectivity.IDLE in states[states.index(grpc.ChannelConnectivity.READY) :]
        )


def test_a_separate_gateway_is_ready_only_while_its_server_is():
    port = free_port()
    with Tokenwire("gateway", "--target", f"127.0.0.1:{port}") as gateway:
        wait_for(lambda: gateway.status("/health/live") == 200, "the gateway")
        refused = httpx.post(gateway.url + CHAT, json={"messages": HI})
        assert (gateway.status(), refused.status_code) == (503, 503)
        assert str(port) not in refused.text
        with scripted_server("--grpc-port", port) as server:
            wait_for(lambda: gateway.status() == 200, "readiness")
            with httpx.stream("POST", gateway.url + CHAT, json={"messages": HI, "stream": True}):
                assert server.metric("tokenwire_engine_jobs") == 1
            wait_for(lambda: server.metric("tokenwire_engine_jobs") == 0, "the abort", seconds=5)
        wait_for(lambda: gateway.status() == 503, "unreadiness")


@pytest.mark.parametrize("signals", [1, 2])
def test_a_separate_gateway_drains_unless_it_gets_a_second_signal(signals):
    body = {"messages": HI, "max_tokens": 300, "stream": True}
    with (
        scripted_server() as server,
        Tokenwire("gateway", "--target", server.target) as gateway,
        ThreadPoolExecutor(1) as pool,
    ):
        wait_for(lambda: gateway.status() == 200, "the gateway")
        running = pool.submit(httpx.post, gateway.url + CHAT, json=body, timeout=60)
        wait_for(lambda: server.metric("tokenwire_engine_jobs") == 1, "the stream")
        gateway.popen.terminate()
        wait_for(lambda: gateway.status("/v1/models") == 503, "the drain")
        if signals == 2:
            gateway.popen.terminate()
        last = events(running.result())[-1]
        assert last == "[DONE]" if signals == 1 else last["error"]["code"] == "unavailable"
        assert gateway.popen.wait(20) == 0


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_drain_waits_until_a_slow_reader_has_its_rest_reply(is_streamed):
    options = {"max_tokens": 8000, "logprobs": True, "top_logprobs": 20, "stream": is_streamed}
    with (
        scripted_server(pace=0, env={"SCRIPTED_STEP": "100"}) as server,
        connect(server, buffer=1 << 16) as connection,
    ):
        connection.sendall(chat_request(**options))
        response = response_on(connection)
        server.popen.terminate()
        body = b""
        while data := response.read(1 << 18):  # 2 MB a second.
            body += data
            time.sleep(0.125)
        assert len(body) > 7 << 20
        assert body.endswith(b"[DONE]\n\n") if is_streamed else json.loads(body)["usage"]
        assert server.popen.wait(20) == 0


def test_a_drain_waits_until_a_slow_reader_has_its_grpc_reply():
    sampling = {"max_tokens": 8000, "logprobs": 20}
    with (
        scripted_server(pace=0, env={"SCRIPTED_STEP": "100"}) as server,
        grpc.insecure_channel(server.target, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        method = channel.unary_stream("/tokenwire.v1.ChatService/Chat")  # It reads when asked to.
        replies = method(ChatRequest(messages=HI, sampling=sampling).SerializeToString())
        wait_for(lambda: server.metric("tokenwire_tokens_total", kind="completion"), "the reply")
        server.popen.terminate()
        time.sleep(3)
        (reply,) = replies
        assert ChatResponse.FromString(reply).usage.completion_tokens == 8000
        assert server.popen.wait(20) == 0


@ONE_OR_TWO_WORKERS
def test_paused_calls_can_be_resumed_during_a_drain(workers):
    admin = {"authorization": "Bearer root"}
    with (
        scripted_server("--admin-key", "root", "--workers", workers) as server,
        Client(server.target) as llm,
    ):
        reply = begun(llm.chat_stream(HI, max_tokens=200))
        httpx.post(f"{server.url}/pause?mode=keep", headers=admin).raise_for_status()
        server.popen.terminate()
        wait_for(lambda: server.status() != 200, "the drain")
        assert httpx.post(f"{server.url}/resume", headers=admin).status_code == 200
        assert reply.result().usage.completion_tokens == 200
        assert server.popen.wait(20) == 0
