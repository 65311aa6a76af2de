"""Someone who runs `vllm serve` changes one word."""

import json
import os
import resource
from importlib.metadata import version
from pathlib import Path
from unittest.mock import patch

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.processes import BIN, SMOLLM2, Tokenwire, free_port, wait_for
from tests.support import files
from tests.support.commands import parsed, scripted_server
from tests.support.examples import PAY
from tests.support.server import CHAT, HI
from tokenwire import Client, ModelNotFoundError, UnsupportedError
from tokenwire_server.cli.serve_line import read_serve_line
from tokenwire_server.startup import StartupError


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --port 9", {"http_port": 9}),
        ("--model m --port=9", {"model": "m", "http_port": 9}),
        ("m --max-model-len 4k", {"max_model_len": 4000}),
        ("m --max_model_len 4K", {"max_model_len": 4096}),
        ("m --max-model-len 1.5m", {"max_model_len": 1_500_000}),
        ("m --max-model-len auto", {"max_model_len": -1}),
        ("m --max-model-len -1", {"max_model_len": -1}),
        ("m -- --dtype half --headless", {"dtype": "half", "headless": True}),
        ("m --served-model-name a b --api-key k l", {"names": ["a", "b"], "api_key": ["k", "l"]}),
        ("m --served-model-name a --served-model-name b", {"names": ["a", "b"]}),
        ("--served-model-name a m", {"model": "m", "names": ["a"]}),
        ("--api-key -k m --port 9", {"model": "m", "api_key": ["-k"]}),
        ("m --config-format hf --load-format hf", {"checkpoint_format": "huggingface"}),
        ("m --tokenizer-mode auto --load-format auto", {"tokenizer_backend": "auto"}),
        ("m --skip-tokenizer-init", {"tokenizer_backend": "null"}),
        ('m --allowed-origins ["a","b"]', {"cors_origin": ["a", "b"]}),
        ("m --ssl-certfile c --ssl-keyfile k", {"tls_cert": Path("c"), "tls_key": Path("k")}),
        ("m --ssl-ca-certs c --ssl-cert-reqs 2", {"tls_client_ca": Path("c")}),
        ("m --ssl-ca-certs c", {"tls_client_ca": None}),
        ("m --log-level DEBUG --shutdown-timeout 5", {"log_level": "debug", "drain_grace": 5}),
        ("m --override-generation-config.top_k 3", {"default_sampling": '{"top_k": 3}'}),
        (
            "m --api-server-count 1 --no-enable-log-outputs --enable-auto-tool-choice",
            {"model": "m"},
        ),
    ],
)
def test_a_flag_of_vllms_front_end_becomes_ours(line, expected):
    settings, sorted_line = parsed(*line.split())
    assert {name: getattr(settings, name) for name in expected} == expected
    assert sorted_line.engine_flags == []


_ENGINES = ["-tp 2", "--enforce-eager", "-O3", "--seed -1", "-cc.mode=3", "--ignore_patterns a b"]
_OURS = ["--port 9", "--enable-auto-tool-choice", "--api-key a b", "--clamp-max-tokens"]


@given(st.permutations([*_ENGINES, *_OURS, "--"]))
def test_flags_come_in_any_order_on_either_side_of_the_dashes(order):
    line = read_serve_line(["m", *" ".join(order).split()])
    assert line.engine_flags == " ".join(flag for flag in order if flag in _ENGINES).split()
    ours = {"m", "--http-port=9", "--api-key=a", "--api-key=b", "--clamp-max-tokens"}
    assert set(line.our_arguments) == ours


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("--lora-modules {", "--lora-modules takes NAME=PATH"),
        ("-dpm", "--data-parallel-multi-port-external-lb is not supported. Run several servers"),
        ("--root-path /a", "Put a proxy in front"),
        ("--ssl-cert-reqs 2", "together with --ssl-ca-certs"),
        ("--config-format hf --load-format mistral", "mistral contradicts --config-format hf"),
        ("--tokenizer-mode hf --tokenizer-backend byte", "hf contradicts --tokenizer-backend byte"),
        ("--allowed-origins *", "must be a JSON list"),
        ("--port", "--port needs a value"),
        ("--host.a 1", "--host does not take JSON"),
        ("--config /no/such.yaml", "Cannot read /no/such.yaml"),
    ],
)
def test_a_flag_that_cannot_be_honoured_says_what_to_do(line, problem):
    with pytest.raises(StartupError, match=problem):
        read_serve_line(["m", *line.split()])


CONFIG = """model: m
port: 9
served-model-name: [a, b]
api_key: saved
max-model-len: 32k
enable-auto-tool-choice: true
enable-prefix-caching: false
clamp-max-tokens: false
tensor_parallel_size: 2
allowed-origins: ["https://a.example"]
default-chat-template-kwargs:
  enable_thinking: false
speculative-config: {method: ngram}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_flags_and_the_command_line_wins(tmp_path, encoding):
    (path := tmp_path / "serve.yaml").write_text(CONFIG, encoding, newline="\r\n")
    settings, line = parsed("--api-key", "typed", "--config", path, "-tp", 4)
    assert (settings.model, settings.http_port, settings.names) == ("m", 9, ["a", "b"])
    assert (settings.api_key, settings.max_model_len) == (["typed"], 32_000)
    assert settings.cors_origin == ["https://a.example"]
    assert json.loads(settings.default_chat_template_kwargs) == {"enable_thinking": False}
    assert line.engine_flags == [
        *("--no-enable-prefix-caching", "--tensor-parallel-size", "2"),
        *("--speculative-config", '{"method": "ngram"}', "-tp", "4"),
    ]
    assert parsed("other", "--config", path)[0].model == "other"


def test_a_name_from_the_environment_stays_whole(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_SERVED_MODEL_NAME", "My Model")
    assert parsed("m")[0].names == ["My Model"]


def test_where_to_download_and_with_which_token_become_the_hubs_variables():
    with patch.dict(os.environ):
        read_serve_line(["m", "--download-dir", "/data", "--hf-token", "t"])
        assert (os.environ["HF_HUB_CACHE"], os.environ["HF_TOKEN"]) == ("/data", "t")


@pytest.mark.parametrize(
    ("saved", "typed", "expected"),
    [
        ('allowed-origins: ["*"]', "--cors-origin a", {"cors_origin": ["a"]}),
        ("tokenizer-mode: mistral", "--tokenizer-backend byte", {"tokenizer_backend": "byte"}),
        ("tokenizer-backend: null", "", {"tokenizer_backend": "null"}),
        ("clamp-max-tokens: false", "", {"clamp_max_tokens": False}),
        ("", "--clamp-max-tokens --no-clamp-max-tokens", {"clamp_max_tokens": False}),
        ("", "-asc 4", {"workers": 4}),
        ("", "--api-server-count 0", {"headless": True, "clamp_max_tokens": True}),
    ],
)
def test_the_line_beats_the_file_and_the_file_beats_variables(
    tmp_path, monkeypatch, saved, typed, expected
):
    monkeypatch.setenv("TOKENWIRE_CLAMP_MAX_TOKENS", "1")
    (path := tmp_path / "serve.yaml").write_text(saved)
    settings, _ = parsed("m", "--config", path, *typed.split())
    assert {name: getattr(settings, name) for name in expected} == expected


def test_with_the_model_in_a_variable_a_name_or_a_key_is_not_taken_for_it(monkeypatch):
    monkeypatch.setenv("TOKENWIRE_MODEL", "m")
    settings, _ = parsed("--served-model-name", "a", "b")
    assert (settings.model, settings.names) == ("m", ["a", "b"])
    assert parsed("--api-key", "k", "org/other")[0].model == "org/other"
    with pytest.raises(StartupError, match=r"^With TOKENWIRE_MODEL set, give each key"):
        read_serve_line(["--api-key", "first", "second"])


KEY = {"authorization": "Bearer from-vllm"}


@pytest.fixture(scope="module")
def moved():
    port = free_port()
    line = f"--port {port} --served-model-name second --max-model-len 4k --enable-auto-tool-choice"
    with scripted_server(*line.split(), env={"VLLM_API_KEY": "from-vllm"}) as server:
        assert server.url.endswith(f":{port}")
        yield server


@pytest.fixture(scope="module", params=["own gateway", "separate gateway"])
def http(request, moved):
    if request.param == "own gateway":
        with httpx.Client(base_url=moved.url, headers=KEY) as client:
            yield client
        return
    with (
        Tokenwire("gateway", "--target", moved.target) as gateway,
        httpx.Client(base_url=gateway.url, headers=KEY) as client,
    ):
        wait_for(lambda: gateway.status() == 200, "the gateway")
        yield client


def test_vllms_key_guards_all_but_health(http):
    paths = ["/v1/models", "/version", "/load", "/tokenizer_info", "/ping"]
    assert [http.get(path).status_code for path in paths] == [200] * 5
    assert [httpx.get(f"{http.base_url}{path}").status_code for path in paths] == [401] * 4 + [200]
    assert httpx.post(f"{http.base_url}/ping").status_code == 200


def test_a_key_of_our_own_replaces_vllms():
    with scripted_server("--api-key", "ours", env={"VLLM_API_KEY": "from-vllm"}) as server:
        assert httpx.get(f"{server.url}/v1/models", headers=KEY).status_code == 401


def test_every_name_is_served_and_replies_carry_the_first(moved, http):
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["test", "second"]
    assert http.get("/v1/models/second").json()["id"] == "second"
    body = {"model": "second", "messages": HI, "max_tokens": 1}
    assert http.post(CHAT, json=body).json()["model"] == "test"
    with (
        Client(moved.target, api_key="from-vllm", model="third") as llm,
        pytest.raises(ModelNotFoundError, match="'test', 'second'"),
    ):
        llm.chat(HI)


def test_load_counts_open_generations(http):
    assert http.get("/load").json() == {"server_load": 0}
    with http.stream("POST", CHAT, json={"messages": HI, "stream": True}):
        assert http.get("/load").json() == {"server_load": 1}
    wait_for(lambda: http.get("/load").json() == {"server_load": 0}, "the stream to end")


def test_version_and_tokenizer_info_describe_this_server(http):
    versions = http.get("/version").json()
    assert versions["version"] == versions["tokenwire_version"] == version("tokenwire")
    info = http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"]) == ("<bos>", "<|im_end|>")
    assert info["chat_template"] == files.trl_templates()["qwen3"]
    assert info["tokenizer_class"]


def test_a_flag_that_changes_nothing_is_logged(moved):
    assert "--enable-auto-tool-choice is not needed: that is always on" in moved.output


@pytest.mark.parametrize("command", ["serve", "gateway"])
def test_the_limit_on_open_files_is_raised(moved, command):
    arguments = {
        "serve": (files.qwen_folder(), "--engine", "none"),
        "gateway": ("--target", moved.target),
    }
    shell = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh", BIN / "tokenwire")
    with Tokenwire(command, *arguments[command], program=shell) as server:
        soft, hard = resource.prlimit(server.popen.pid, resource.RLIMIT_NOFILE)
    assert soft == min(1 << 20, hard)


def test_the_tool_flags_that_people_paste_start_a_model_without_tools():
    flags = ("--enable-auto-tool-choice", "--tool-call-parser", "hermes")
    with (
        Tokenwire("serve", SMOLLM2, "--engine", "none", *flags) as server,
        Client(server.target) as llm,
    ):
        assert "WARNING --tool-call-parser has no effect" in server.output
        assert llm.tokenize_chat(HI).count
        with pytest.raises(UnsupportedError, match="tools is not supported"):
            llm.tokenize_chat(HI, tools=[PAY])
