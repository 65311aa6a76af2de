"""`tokenwire chat`, `tokenize`, `detokenize` and `info`."""

import json
import subprocess
import sys

import pytest

from harness.processes import free_port
from tests.support import files
from tests.support.commands import refusal, tokenwire
from tests.support.examples import NOTE, user

ESCAPES = "a\x1b]0;owned\x07\x1b[2J\x9bb"


@pytest.fixture
def command(server):
    def run(*arguments, **options):
        done = tokenwire(*arguments, "--target", server.target, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode()

    return run


def test_help_and_version_load_nothing_heavy():
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules))\n"
    code += "from tokenwire_server.cli import main; main()"
    for arguments, text in ((["--version"], "tokenwire 0."), (["serve", "--help"], "--api-key")):
        shown = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True)
        assert text in shown
        assert not {"grpc", "torch", "tokenizers", "uvicorn"} & set(shown.split())


def test_tokenize_reads_an_argument_a_file_or_standard_input(server, command):
    text = "the end\r\n"
    saved = files.new_folder({"a.txt": text.encode("utf-8-sig")}) / "a.txt"
    outputs = {
        command("tokenize", "--json", text),
        command("tokenize", "--json", "--file", saved),
        command("tokenize", "--json", input=text),
    }
    (output,) = outputs
    assert json.loads(output)["token_ids"] == server.ids(text)
    assert command("detokenize", input=output) == text


def test_the_token_view_shows_the_text_the_ids_and_the_count(server, command):
    ids = server.ids("the end")
    assert command("tokenize", "the end") == f"the end\n\n{ids[0]} {ids[1]}\n2 tokens\n"
    assert "\x1b[" in command("tokenize", "the end", env={"FORCE_COLOR": "1", "TERM": "xterm"})


def test_tokenize_renders_a_chat_from_text_or_json(server, command):
    assert command("tokenize", "--chat", "Hi").startswith("<|im_start|>user↵\nHi<|im_end|>↵\n")
    body = {"messages": [user("Hi")], "tools": [NOTE], "model": "ignored"}
    expected = server.client.tokenize_chat(body["messages"], tools=[NOTE]).count
    assert (
        json.loads(command("tokenize", "--chat", "--json", input=json.dumps(body)))["count"]
        == expected
    )


def test_info(command):
    assert "hermes" in command("info")
    assert json.loads(command("info", "--json"))["context_length"] == 8192


def test_chat_shows_reasoning_and_calls_and_keeps_the_history(server, command):
    server.say('<think>hm</think>See.<tool_call>\n{"name": "note", "arguments": {}}\n</tool_call>')
    tools = files.new_folder({"tools.json": [NOTE]}) / "tools.json"
    assert command("chat", "--tools", tools, input="Hi\nnoted\n") == "hm\nSee.\n→ note {}\n" * 2
    assert "<tool_response>\nnoted" in server.client.detokenize(server.engine.jobs[-1].prompt.ids)


def test_no_text_can_send_escape_sequences_to_the_terminal(server, command):
    ids = server.say(ESCAPES)
    shown = command("chat", input="Hi\n") + command("tokenize", ESCAPES)
    shown += command("detokenize", "--json", *ids)
    assert shown.count("owned") == 3
    assert not set(shown) & set("\x1b\x07\x9b")


def test_failures_are_one_line_that_says_what_to_do(start):
    assert "Start one with `tokenwire serve`" in refusal(
        "info", "--target", f"127.0.0.1:{free_port()}"
    )
    target = ("--target", start(api_keys=["sesame"]).target)
    assert "set --api-key" in refusal("chat", *target)
    assert "'x' is not a token id" in refusal(
        "detokenize", "1", "x", *target, "--api-key", "sesame"
    )


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_terminal_that_is_not_utf8_gets_escapes(server, command, encoding):
    env, text = {"PYTHONIOENCODING": encoding}, "東\n🦩"
    assert command("tokenize", text, env=env).startswith("\\u6771\\u21b5\n\\U0001f9a9\n")
    shown = json.loads(command("tokenize", "--json", text, env=env))
    assert shown == json.loads(command("tokenize", "--json", text))
    ids = map(str, server.ids(text))
    assert json.loads(command("detokenize", "--json", *ids, env=env)) == {"text": text}
