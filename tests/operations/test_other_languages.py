"""Clients that know only the protos, or only what reflection tells them."""

import subprocess

import pytest

from harness.processes import ROOT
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
