"""The client as scripts use it, each in a process of its own."""

import os
import socket
import subprocess
import sys

AT_MODULE_LEVEL = """
import asyncio, sys, tokenwire
llm = tokenwire.AsyncClient(sys.argv[1])
for _ in range(2):
    print(asyncio.run(llm.get_model()).name)
"""
FORKING = """
import multiprocessing, sys, tokenwire
llm = tokenwire.Client(sys.argv[1], timeout=20)
def name(_):
    return llm.get_model().name
print(name(0), flush=True)
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(*pool.map(name, range(2)), name(0))
"""
PLAIN = """
import sys, tokenwire
print(tokenwire.Client(sys.argv[1], max_retries=0, timeout=20).get_model().name)
"""


def printed(script, target, env=os.environ):
    return subprocess.check_output(
        [sys.executable, "-c", script, target], env=env, text=True, timeout=60
    )


def test_an_async_client_made_before_any_loop(server):
    assert printed(AT_MODULE_LEVEL, server.target) == "test\ntest\n"


def test_a_client_that_forked_workers_inherit(server):
    assert printed(FORKING, server.target) == "test\ntest test test\n"


def test_loopback_is_reached_past_a_proxy(server):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        env["http_proxy"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for target in (server.target, server.target.replace("127.0.0.1", "localhost")):
            assert printed(PLAIN, target, env) == "test\n"
