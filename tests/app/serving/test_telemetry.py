import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.processes import ROOT, Tokenwire, wait_for
from tests.support.commands import scripted_server
from tests.support.examples import user
from tests.support.server import CHAT, HI

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.fixture
def collector():
    spans = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.update({s.name: s for scope in resource.scope_spans for s in scope.spans})
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


def test_a_trace_and_a_request_id_follow_a_call_from_gateway_to_server(collector):
    url, spans = collector
    with (
        scripted_server("--otlp-endpoint", url, "--log-format", "json") as server,
        Tokenwire("gateway", "--target", server.target, "--otlp-endpoint", url) as gateway,
    ):
        wait_for(lambda: gateway.status() == 200, "the gateway")
        body = {"messages": [user("my secret plan")], "max_tokens": 3}
        headers = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        response = httpx.post(gateway.url + CHAT, json=body, headers=headers)
        httpx.post(
            gateway.url + CHAT,
            json={"messages": [{"role": "my secret role"}]},
            headers={"traceparent": f"00-{TRACE}-{PARENT}-00"},
        )
    outer, inner = spans[f"POST {CHAT}"], spans["tokenwire.v1/Chat"]
    assert outer.trace_id.hex() == inner.trace_id.hex() == TRACE
    assert (outer.parent_span_id.hex(), inner.parent_span_id) == (PARENT, outer.span_id)
    lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
    (line,) = [
        entry for entry in lines if entry.get("request_id") == response.headers["x-request-id"]
    ]
    assert (line["method"], line["status"], line["completion_tokens"]) == ("Chat", "OK", 3)
    assert "secret" not in server.output + gateway.output + str(spans)


@pytest.mark.parametrize(("level", "lines"), [("info", 1), ("warning", 0)])
def test_a_call_logs_one_line_at_info(level, lines):
    with scripted_server("--log-level", level) as server:
        body, headers = {"messages": HI, "max_tokens": 3}, {"x-request-id": "mine"}
        httpx.post(server.url + CHAT, json=body, headers=headers).raise_for_status()
        pattern = r"^\d\d:\d\d:\d\d INFO call method=Chat request_id=mine .* status=OK ms=[\d.]+$"
        assert len(re.findall(pattern, server.output, re.MULTILINE)) == lines


def test_metrics_count_calls_tokens_and_times(server):
    prompt = server.client.chat(HI, max_tokens=5).usage.prompt_tokens
    server.post(top_p=7)
    counts = {
        ("calls_total", "status", "OK"): 1,
        ("calls_total", "status", "INVALID_ARGUMENT"): 1,
        ("http_requests_total", "status", "400"): 1,
        ("tokens_total", "kind", "prompt"): prompt,
        ("tokens_total", "kind", "completion"): 5,
        ("call_duration_seconds_count", "method", "Chat"): 2,
        ("time_to_first_token_seconds_bucket", "le", "+Inf"): 1,
        ("inter_token_seconds_bucket", "le", "+Inf"): 4,
        ("inter_token_seconds_bucket", "le", "160.0"): 4,
    }
    assert {
        key: server.metric(f"tokenwire_{key[0]}", **{key[1]: key[2]}) for key in counts
    } == counts
    assert server.metric("tokenwire_inter_token_seconds_sum") > 0


def test_every_metric_is_in_the_manual(server):
    server.client.chat(HI, max_tokens=1)
    names = set(re.findall(r"# TYPE tokenwire_(\w+)", server.http.get("/metrics").text))
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert names == set(re.findall(r"\| `tokenwire_(\w+)`", manual))


def test_every_metric_of_ours_names_the_model(server):
    server.post(max_tokens=1)
    lines = re.findall(r"(?m)^tokenwire_.*", server.http.get("/metrics").text)
    assert len(lines) > 20
    assert [line for line in lines if 'model_name="test"' not in line] == []


@pytest.mark.parametrize("body", [{"prompt": "Hi"}, {"messages": HI}])
def test_rest_tokenize_is_one_call(server, body):
    assert server.post("/tokenize", **body).json()["max_model_len"] == 8192
    assert server.metric("tokenwire_calls_total") == 1
