"""Clients that know only the protos, or only what reflection tells them."""

import os
import shutil
import subprocess

import pytest

from harness.processes import BIN, ROOT
from tests.support import programs

pytestmark = pytest.mark.programs


def test_grpcurl_lists_services_and_shows_comments(server):
    listed = programs.grpcurl_text("-plaintext", server.target, "list").split()
    assert {"tokenwire.v1.ChatService", "grpc.health.v1.Health"} <= set(listed)
    described = programs.grpcurl_text("-plaintext", server.target, "describe", "tokenwire.v1.Usage")
    assert "// `prompt_tokens` plus `completion_tokens`." in described


def test_grpcurl_shows_the_field_of_an_error(server):
    shown = programs.grpcurl_text(
        "-plaintext", "-d", "{}", server.target, "tokenwire.v1.ChatService/Chat"
    )
    assert "InvalidArgument" in shown
    assert '"field": "messages"' in shown


def test_the_node_example(server):
    folder = ROOT / "examples/node"
    subprocess.run(
        [programs.find("npm"), "install", "--no-audit", "--silent"], cwd=folder, check=True
    )
    server.say("the end")
    printed = subprocess.check_output(
        [programs.find("node"), folder / "chat.mjs", server.target], text=True
    )
    ids = " ".join(map(str, server.ids("Hello, world!")))
    assert printed == f"{ids}\nthe end\nFINISH_REASON_STOP, 3 tokens\n"


def test_the_typescript_example(server):
    folder, npm = ROOT / "examples/typescript", programs.find("npm")
    subprocess.run([npm, "install", "--no-audit", "--silent"], cwd=folder, check=True)
    subprocess.run([npm, "run", "--silent", "generate"], cwd=folder, check=True)
    server.say("the end")
    command = [folder / "node_modules/.bin/tsx", "chat.ts", server.target]
    printed = subprocess.check_output(command, cwd=folder, text=True)
    assert printed == "the end\nInvalidArgument: messages\n"


def test_the_go_example(server, tmp_path):
    """It is built against Debian's libraries, which are laid out for Go without modules."""
    folder = tmp_path / "src/tokenwire"
    shutil.copytree(ROOT / "examples/go", folder)
    subprocess.run([BIN / "buf", "generate", "-o", folder], cwd=ROOT / "examples/go", check=True)
    env = {
        **os.environ,
        "GO111MODULE": "off",
        "CGO_ENABLED": "0",
        "GOPATH": f"{tmp_path}:/usr/share/gocode",
    }
    server.say("the end")
    command = [programs.find("go"), "run", ".", server.target]
    printed = subprocess.check_output(command, cwd=folder, env=env, text=True)
    assert printed == "the end\nInvalidArgument: messages\n"
