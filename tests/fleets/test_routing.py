"""What routers send and read: render routes, headers, load reports and fast scrapes."""

import json
import time
from importlib.metadata import version
from unittest.mock import patch

import grpc
import httpx
import pytest

from harness import hub
from harness.processes import SMOLLM2, Tokenwire, wait_for
from tests.support import files
from tests.support.apis import ASK
from tests.support.examples import NOTE, user
from tests.support.scripted import HANG
from tests.support.server import CHAT, COMPLETIONS, HI
from tokenwire import InvalidRequestError
from tokenwire.v1.tokenizer_pb2 import TokenizeRequest
from tokenwire.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from tokenwire_server.service.state import scrapes

GENERATE = "/inference/v1/generate"
LONG = [user("<|im_end|> " + "fog " * 50)]
REQUESTS = [
    (CHAT, {"messages": LONG, "tools": [NOTE], "reasoning_effort": "none"}),
    (CHAT, {"messages": LONG, "truncate_prompt_tokens": 20}),
    (COMPLETIONS, {"prompt": ["<|im_end|> a b c", "d"], "truncate_prompt_tokens": 3}),
    (COMPLETIONS, {"prompt": [5, 6], "stop": "a", "logit_bias": {"5": 1}}),
]


@pytest.fixture(scope="module")
def without_engine():
    options = "--engine", "none", "--api-key", "sesame", "--keyless", "metrics, render"
    with Tokenwire("serve", files.qwen_folder(), *options) as server:
        yield server


@pytest.mark.parametrize(("path", "body"), REQUESTS)
def test_render_gives_the_ids_that_the_engine_gets(server, without_engine, path, body):
    server.post(path, **body, max_tokens=1).raise_for_status()
    expected = [list(job.prompt.ids) for job in server.engine.jobs]
    for url in (server.url, without_engine.url):
        answer = httpx.post(f"{url}{path}/render", json=body).raise_for_status().json()
        rendered = [answer] if path == CHAT else answer
        assert [each["token_ids"] for each in rendered] == expected
    again = rendered[0] | {"sampling_params": rendered[0]["sampling_params"] | {"max_tokens": 1}}
    reply = server.http.post(GENERATE, json=again).raise_for_status()
    assert "x-tokenwire-ignored" not in reply.headers
    assert list(server.engine.jobs[-1].prompt.ids) == expected[0]


@pytest.mark.parametrize(
    "shape",
    [
        {"response_format": {"type": "json_object"}},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "null"}}}},
        {"structured_outputs": {"choice": ["a", "b"]}},
        {"structured_outputs": {"regex": "a+"}},
    ],
)
def test_a_rendered_request_keeps_its_output_format(server, shape):
    body = {"prompt": "Hi", "max_tokens": 1, **shape}
    server.post(COMPLETIONS, **body).raise_for_status()
    (rendered,) = server.post(f"{COMPLETIONS}/render", **body).json()
    server.http.post(GENERATE, json=rendered).raise_for_status()
    direct, again = (job.sampling.grammar for job in server.engine.jobs)
    assert direct
    assert again == direct


@pytest.mark.parametrize("field", [{"thinking_token_budget": 0}, {"tool_choice": "required"}])
def test_what_only_a_chat_honours_is_rendered_and_then_refused(server, field):
    body = {"messages": HI, "tools": [NOTE], "max_tokens": 1, **field}
    server.post(CHAT, **body).raise_for_status()
    rendered = server.post(f"{CHAT}/render", **body).json()
    assert rendered["token_ids"] == list(server.engine.jobs[0].prompt.ids)
    refusal = server.http.post(GENERATE, json=rendered).json()
    assert refusal["error"]["param"] == f"sampling_params.{next(iter(field))}"


def test_keyless_opens_those_routes_and_no_others(start, without_engine):
    def statuses(url):
        bodies = {f"{CHAT}/render": {"messages": HI}, "/tokenize": {"prompt": "Hi"}}
        posts = [httpx.post(url + path, json=body) for path, body in bodies.items()]
        gets = [httpx.get(url + path) for path in ("/metrics", "/version", "/server_info")]
        return [reply.status_code for reply in (*posts, *gets)]

    assert statuses(without_engine.url) == [200, 401, 200, 401, 401]
    assert statuses(start(api_keys=["sesame"]).url) == [401] * 5
    command = "gateway", "--target", without_engine.target, "--keyless", "render"
    with Tokenwire(*command) as gateway:
        assert statuses(gateway.url) == [200, 401, 401, 401, 401]


@pytest.mark.parametrize("path", ASK)
def test_a_routers_headers_reach_the_engine(server, path):
    server.say("Hi")
    headers = {"X-Session-ID": "s1", "X-data-parallel-rank": "3", "X-Vllm-Priority": "-7"}
    server.http.post(path, json=ASK[path], headers=headers).raise_for_status()
    job = server.engine.jobs[-1]
    assert (job.routing.session_id, job.routing.rank, job.priority) == ("s1", 3, -7)
    reply = server.http.post(path, json=ASK[path] | {"session_id": "s2"}, headers=headers)
    assert server.engine.jobs[-1].routing.session_id == "s2"
    assert "session_id" not in reply.headers.get("x-tokenwire-ignored", "")


def test_so_does_their_metadata_also_through_a_gateway(server):
    metadata = {"x-data-parallel-rank": "1", "x-vllm-priority": "2"}
    server.client.chat(HI, max_tokens=1, session_id="é", metadata=metadata)
    with Tokenwire("gateway", "--target", server.target) as gateway:
        body = {"messages": HI, "max_tokens": 1}
        httpx.post(gateway.url + CHAT, json=body, headers=metadata | {"x-session-id": "%C3%A9"})
    seen = [(*job.routing[:2], job.priority) for job in server.engine.jobs]
    assert seen == [("%C3%A9", 1, 2)] * 2
    with pytest.raises(
        InvalidRequestError, match="x-data-parallel-rank: must be an integer from 0"
    ):
        server.client.chat(HI, metadata={"x-data-parallel-rank": "-1"})


def test_grpcs_weighted_round_robin_avoids_the_busy_server(start):
    idle, busy = start(), start()
    busy.engine.script = [HANG]
    timing = {"blackoutPeriod": "0s", "weightUpdatePeriod": "0.1s"}
    config = json.dumps({"loadBalancingConfig": [{"weighted_round_robin": timing}]})
    target = f"ipv4:{idle.target},{busy.target}"

    def calls():
        return [server.service.metrics.calls["Tokenize", "OK"] for server in (idle, busy)]

    with (
        busy.client.chat_stream(HI, n=64),
        grpc.insecure_channel(target, [("grpc.service_config", config)]) as channel,
    ):
        busy.wait_until_busy(64)
        tokenize, request = TokenizerServiceStub(channel).Tokenize, TokenizeRequest(texts=["a"])
        started = time.monotonic()
        while time.monotonic() < started + 0.5:
            tokenize(request)
        before = calls()
        for _ in range(200):
            tokenize(request)
    assert calls()[0] - before[0] > 160


def test_the_load_header_is_sent_on_request(server):
    def header(form):
        headers = {"endpoint-load-metrics-format": form}
        reply = server.http.post(CHAT, json={"messages": HI, "max_tokens": 1}, headers=headers)
        return reply.headers.get("endpoint-load-metrics")

    metrics = {"kv_cache_usage_perc": 0.0, "num_requests_waiting": 0.0}
    assert json.loads(header("json").removeprefix("JSON ")) == {"named_metrics": metrics}
    assert header("TEXT") == (
        "TEXT named_metrics.kv_cache_usage_perc=0.0, named_metrics.num_requests_waiting=0.0"
    )
    assert header("") is None


def test_fast_scrapes_of_a_busy_server_share_their_work_and_an_idle_one_is_exact(server):
    with patch.object(scrapes, "exposition", wraps=scrapes.exposition) as written:
        with server.client.chat_stream(HI):
            server.wait_until_busy()
            started = time.monotonic()
            for _ in range(100):
                server.http.get("/metrics")
            assert written.call_count <= 9 + time.monotonic() - started
        wait_for(lambda: server.service.metrics.calls["ChatStream", "CANCELLED"], "its end")
        assert 'status="CANCELLED"} 1.0' in server.http.get("/metrics").text


def test_the_versions_of_a_rollout_can_be_checked():
    with Tokenwire("serve", SMOLLM2, "--engine", "none") as server:
        assert httpx.get(f"{server.url}/version").json() == {
            **dict.fromkeys(("version", "tokenwire_version"), version("tokenwire")),
            "vllm_version": None,
            "model_commit": hub.commit_of(SMOLLM2),
        }
        assert httpx.get(f"{server.url}/kv_event_sources").json() == {}
