"""The real Codex and Claude Code, set up as the manual says, each read a file and answer."""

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


def output_of(program, *arguments, home, env):
    done = subprocess.run(
        [FOLDER / "node_modules/.bin" / program, *arguments, "What is in word.txt?"],
        cwd=home,
        env={"PATH": os.environ["PATH"], "HOME": str(home), **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def from_manual(name, server):
    return example(name).replace("http://localhost:8000", server.url).replace("NAME", "test")


def test_codex(server, tmp_path):
    server.call_then_answer("exec_command", {"cmd": "cat word.txt"}, "marzipan")
    quiet = (
        "check_for_update_on_startup = false\nanalytics.enabled = false\nfeatures.plugins = false\n"
    )
    (tmp_path / "config.toml").write_text(quiet + from_manual("clients.md#codex:toml", server))
    # Its sandbox needs user namespaces, which containers lack. Only the scripted command runs.
    arguments = ("exec", "--skip-git-repo-check", "--sandbox", "danger-full-access")
    env = {"CODEX_HOME": str(tmp_path), "TOKENWIRE_API_KEY": "key"}
    assert output_of("codex", *arguments, home=tmp_path, env=env) == "It is marzipan."
    assert "<think>\nHm.\n</think>" in server.last_prompt()


def test_claude_code(server, tmp_path):
    server.call_then_answer("Read", {"file_path": str(tmp_path / "word.txt")}, "marzipan")
    exports = from_manual("clients.md#claude-code-and-the-anthropic-sdk:sh", server)
    env = dict(re.findall(r"(\w+)=(\S+)", exports))
    env |= {"ANTHROPIC_API_KEY": "key", "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    assert output_of("claude", "-p", home=tmp_path, env=env) == "It is marzipan."
    statuses = {status for _, status in server.service.metrics.http_requests}
    assert 400 not in statuses
