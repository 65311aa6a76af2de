"""These tests run the official vLLM wheel as on H100s, with `harness.stand_in` as its executor.

vLLM settles on a platform once in a process, so this folder needs a pytest run of its own.
"""

import json
import os
import sys

import pytest

from harness import stand_in
from harness.processes import free_port
from tests.support.adapters import adapter_folder, adapter_weights, base_model
from tests.support.commands import real_server
from tokenwire import Admin, Client

os.environ.update(stand_in.environment())
sys.path += os.environ["PYTHONPATH"].split(os.pathsep)


@pytest.fixture(scope="session")
def served():
    """Its first two calls each compile kernels for over twice its --stall-timeout."""
    events = {"enable_kv_cache_events": True, "endpoint": f"tcp://127.0.0.1:{free_port()}"}
    options = (
        *("--api-key", "one", "two", "--admin-key", "root", "--stall-timeout", 3),
        *("--lora", f"tuned={adapter_folder(adapter_weights(1))}", "--enable-sleep-mode"),
        *("--weight-transfer-config", '{"backend": "nccl"}', "--max-num-batched-tokens", 256),
        *("--kv-events-config", json.dumps(events), "--max-num-seqs", 32),
    )
    slow_start = {"STAND_IN_COMPILE_SECONDS": "7"}
    with real_server("vllm", base_model(), *options, env=slow_start) as server:
        server.events_address = events["endpoint"]
        with Client(server.target, api_key="one", max_retries=0) as llm:
            llm.complete([5], max_tokens=1)
            llm.complete([5], max_tokens=1, logprobs=1)
        server.log_of_first_calls = server.output
        yield server


@pytest.fixture
def llm(served):
    with Client(served.target, api_key="one", timeout=120) as client:
        yield client


@pytest.fixture
def admin(served):
    with Admin(served.target, api_key="root", timeout=120) as admin:
        yield admin
        admin.wake()
        admin.update_weights(base_model(), "base")
        admin.resume()
