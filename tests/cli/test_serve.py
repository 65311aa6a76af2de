"""Start-up: it works, or it ends with one line that says what to do."""

import socket
import subprocess
import sys

import pytest

from harness.processes import Tokenwire
from tests.support import checkpoints, files
from tests.support.commands import refusal
from tests.support.manual import example
from tokenwire import Client, UnsupportedError


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("/no/such/folder", "There is no folder /no/such/folder"),
        ("MODEL --use-vllm-tokenizer --tokenizer-backend byte", "contradicts --tokenizer-backend"),
        ("MODEL --engine torch -- --enforce-eager", "may be vLLM's, but --engine is torch"),
        ("MODEL -- --enforce-eager", "needs vLLM, which is not installed"),
        ("MODEL --engine none --dtype float16", "--dtype has no effect with --engine none"),
        ("MODEL --endpoint-types completions --tool-call-parser hermes", "--endpoint-types leaves"),
        ("MODEL --endpoint-types embeddings", "must be chat, completions"),
        ("MODEL --tool-call-parser glm45", "glm45 is not one of Tokenwire's own parsers"),
        ("MODEL --htp-port 1", "not a flag of Tokenwire's (did you mean --http-port?)"),
        ("--tensor-parallel-size 2 MODEL", "needs vLLM, which is not installed"),
        ("MODEL --engine torch --headless", "--headless is for vLLM"),
        ("MODEL --chat-template=", "--chat-template is empty"),
        ("MODEL --engine none --chat-template /dev/null", "/dev/null is an empty file"),
        ("MODEL --default-chat-template-kwargs [1]", "must be a JSON object"),
        ('MODEL --engine none --default-chat-template-kwargs {"tools":1}', "may not set 'tools'"),
        ('MODEL --default-sampling {"top_p":2}', "top_p: must be from 0 to 1"),
        ("MODEL --engine torch", "has no config.json"),
        ("MODEL --engine none --revision main", "--revision is for hub models"),
        (f"{files.GPT2} --engine none --checkpoint-format mistral", "has no"),
    ],
)
def test_options_that_cannot_work_stop_start_up(arguments, problem):
    words = [files.qwen_folder() if word == "MODEL" else word for word in arguments.split()]
    assert problem in refusal("serve", *words)


def test_chat_without_a_template_stops_start_up():
    folder = files.new_folder({path.name: path for path in checkpoints.tiny_mistral().iterdir()})
    line = refusal("serve", folder, "--tokenizer-backend", "byte", "--endpoint-types", "chat")
    assert "--endpoint-types asks for chat" in line
    assert "--chat-template" in line


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port"])
def test_a_taken_port_stops_start_up_even_if_it_could_be_shared(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        line = refusal(
            "serve", files.qwen_folder(), "--engine", "none", flag, taken.getsockname()[1]
        )
    assert line.endswith(f"Address already in use. Choose another with {flag}.")


def test_options_can_come_from_the_environment_and_none_only_tokenizes():
    env = {"TOKENWIRE_MODEL": files.qwen_folder(), "TOKENWIRE_ENGINE": "none"}
    with Tokenwire("serve", env=env) as server, Client(server.target) as llm:
        assert llm.count("the") == 1
        with pytest.raises(UnsupportedError, match="--engine none"):
            llm.complete("the")
        assert f"{server.target} tokenwire.v1.TokenizerService/Tokenize" in server.output


def test_the_manuals_third_party_backend_installs_and_serves(tmp_path):
    code, project = example("tokenizer-plugins.md:python"), example("tokenizer-plugins.md:toml")
    package = files.new_folder({"latin1.py": code, "pyproject.toml": project})
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path]
    subprocess.run([*pip, package], check=True)
    command = ("serve", package, "--engine", "none", "--tokenizer-backend", "latin1")
    with Tokenwire(*command, env={"PYTHONPATH": tmp_path}) as server, Client(server.target) as llm:
        assert llm.tokenize("café").token_ids == list("café".encode("latin-1"))
        assert llm.detokenize([233]) == "é"
        assert llm.truncate("café", 3) == "caf"
        assert llm.get_model().tokenizer.backend == "latin1"
