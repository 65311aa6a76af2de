"""Keys, TLS and CORS."""

import ssl
from contextlib import suppress

import grpc
import httpx
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness.processes import Tokenwire, wait_for
from tests.support import files
from tests.support.commands import refusal, scripted_server, tokenwire
from tests.support.raw_http import connect
from tests.support.server import CHAT, COMPLETIONS, HI
from tokenwire import Client, UnavailableError
from tokenwire_server.rpc.handlers import SERVICES

KEY = "sesame-0123456789"
METHODS = [f"/{s.full_name}/{method.name}" for s in SERVICES for method in s.methods]
METHODS += [
    f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo" for v in ("v1", "v1alpha")
]
ROUTES = [("GET", path) for path in ("/v1/models", "/v1/models/test", "/metrics")]
ROUTES += [("POST", path) for path in (CHAT, COMPLETIONS, "/tokenize", "/detokenize")]
BODY = {"messages": HI, "max_tokens": 1, "tokens": [5]}


@pytest.fixture(scope="module")
def guarded():
    keys = files.new_folder({"keys": f"\ufeff# Rotated monthly.\r\nolder\r\n{KEY}\r\n"}) / "keys"
    with scripted_server("--api-key-file", keys, "--cors-origin", "https://app.example") as server:
        yield server


@pytest.fixture(scope="module", params=["own", "separate"])
def gateway(request, guarded):
    if request.param == "own":
        yield guarded
    else:
        with Tokenwire("gateway", "--target", guarded.target) as separate:
            wait_for(lambda: separate.status() == 200, "the gateway")
            yield separate


@pytest.mark.parametrize("method", METHODS)
def test_every_rpc_needs_the_key(guarded, method):
    def code(*keys):
        metadata = [("authorization", f"Bearer {key}") for key in keys]
        with grpc.insecure_channel(guarded.target) as channel, suppress(grpc.RpcError):
            rpc = channel.stream_stream(method)(iter([b""]), metadata=metadata, timeout=10)
            list(rpc)
        return rpc.code()

    assert code() is code(KEY[:-1]) is grpc.StatusCode.UNAUTHENTICATED
    assert code(KEY) in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_every_route_needs_the_key(gateway, method, path):
    body = BODY | ({"prompt": "Hi"} if path == COMPLETIONS else {})

    def status(**headers):
        return httpx.request(method, gateway.url + path, json=body, headers=headers).status_code

    assert status() == status(authorization="Bearer wrong") == 401
    assert status(authorization=f"Bearer {KEY}") == 200


def test_health_needs_no_key(guarded):
    with grpc.insecure_channel(guarded.target) as channel:
        assert HealthStub(channel).Check(HealthCheckRequest()).status == 1
    assert guarded.status() == guarded.status("/health/live") == 200


def test_only_the_listed_origin_may_call_from_a_browser(guarded):
    def allowed(origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return httpx.options(guarded.url + CHAT, headers=headers).status_code == 200

    assert allowed("https://app.example")
    assert not allowed("https://other.example")


def test_the_default_address_is_loopback_and_no_key_is_logged(guarded):
    assert guarded.target.startswith("127.0.0.1:")
    assert KEY not in guarded.output


def test_mutual_tls_covers_both_ports_and_every_client(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    pems = [path.read_bytes() for path in (ca, key, cert)]
    with scripted_server("--tls-cert", cert, "--tls-key", key, "--tls-client-ca", ca) as server:
        with Client(server.target, credentials=grpc.ssl_channel_credentials(*pems)) as llm:
            assert llm.count("the") == 1
        for credentials in (None, grpc.ssl_channel_credentials(pems[0])):
            with (
                Client(server.target, credentials=credentials, max_retries=0) as llm,
                pytest.raises(UnavailableError),
            ):
                llm.count("the")
        context = ssl.create_default_context(cafile=ca)
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{server.url}/health", verify=context)
        context.load_cert_chain(cert, key)
        assert httpx.get(f"{server.url}/health", verify=context).status_code == 200
        flags = ("--target-ca", ca, "--target-cert", cert, "--target-key", key)
        assert tokenwire("info", "--target", server.target, *flags).returncode == 0


@pytest.mark.parametrize(
    ("options", "env", "problem"),
    [
        (["--tls-cert", __file__], {}, "needs both --tls-cert and --tls-key"),
        (["--tls-cert", __file__, "--tls-key", __file__], {}, "must be PEM files"),
        (["--api-key-file", "/no/such/file"], {}, "Cannot read /no/such/file"),
        (["--api-key", ""], {}, "--api-key is empty"),
        ([], {"TOKENWIRE_API_KEY": ""}, "TOKENWIRE_API_KEY is set but empty"),
    ],
)
def test_a_security_option_that_cannot_be_honoured_stops_start_up(options, env, problem):
    assert problem in refusal("serve", files.qwen_folder(), "--engine", "none", *options, env=env)


def test_a_tls_connection_that_stays_silent_is_closed_in_time(tmp_path):
    issued = trustme.CA().issue_cert("127.0.0.1")
    issued.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    with (
        scripted_server("--tls-cert", pem, "--tls-key", pem, "--client-timeout", 0.5) as server,
        connect(server) as connection,
        suppress(ConnectionResetError),
    ):
        assert connection.recv(1) == b""
