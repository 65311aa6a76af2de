"""The real Codex and Claude Code, set up as the manual says, on the scripted engine."""

import os
import re
import subprocess

import pytest

from harness.processes import ROOT
from tests.support import programs
from tests.support.manual import example

pytestmark = pytest.mark.programs
FOLDER = ROOT / "tests/data/coding-agents"


@pytest.fixture(scope="module", autouse=True)
def _installed():
    subprocess.run(
        [programs.find("npm"), "install", "--no-audit", "--silent"], cwd=FOLDER, check=True
    )


@pytest.fixture
def server(start, tmp_path):
    (tmp_path / "word.txt").write_text("marzipan")
    return start(context_length=60_000, api_keys=["key"])


def run(program, *arguments, home, env):
    return subprocess.run(
        [FOLDER / "node_modules/.bin" / program, *arguments, "What is in word.txt?"],
        cwd=home,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def from_manual(name, server):
    return example(name).replace("http://localhost:8000", server.url).replace("NAME", "test")


def codex(server, home, has_catalog=True):
    quiet = (
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    )
    config = quiet + from_manual("clients.md#codex:toml", server)
    config = config if has_catalog else re.sub("model_catalog_json.*", "", config)
    (home / "config.toml").write_text(config)
    (home / "models.json").write_text(from_manual("clients.md#codex:json", server))
    # Its sandbox needs user namespaces, which containers lack. Only the scripted call runs.
    arguments = ("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access")
    env = {"CODEX_HOME": str(home), "TOKENWIRE_API_KEY": "key"}
    return run("codex", *arguments, home=home, env=env)


def test_codex_reads_a_file_with_a_model_that_it_does_not_know(server, tmp_path):
    server.call_then_answer("exec_command", {"cmd": "cat word.txt"}, "marzipan")
    assert output_of(codex(server, tmp_path, has_catalog=False)) == "It is marzipan."
    assert "<think>\nHm.\n</think>" in server.last_prompt()


def test_codex_edits_a_file(server, tmp_path):
    patch = '*** Begin Patch\n*** Update File: word.txt\n@@\n-marzipan\n+"é"\n*** End Patch\n'
    server.call_then_answer("apply_patch", {"input": patch}, "word.txt")
    assert output_of(codex(server, tmp_path)) == "It is word.txt."
    assert (tmp_path / "word.txt").read_text() == '"é"\n'
    assert server.last_prompt().count('"name": "apply_patch"') == 2  # The tool, and its call.


def test_codex_recognises_a_full_context(start, tmp_path):
    done = codex(start(context_length=300), tmp_path)
    assert "ran out of room in the model's context window" in done.stderr


def test_claude_code(server, tmp_path):
    server.call_then_answer("Read", {"file_path": str(tmp_path / "word.txt")}, "marzipan")
    exports = from_manual("clients.md#claude-code-and-the-anthropic-sdk:sh", server)
    env = dict(re.findall(r"(\w+)=(\S+)", exports))
    env |= {"ANTHROPIC_API_KEY": "key", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    assert output_of(run("claude", "-p", home=tmp_path, env=env)) == "It is marzipan."
    statuses = {status for _, status in server.service.metrics.http_requests}
    assert 400 not in statuses
