import gc
import os
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings

from harness.processes import QUICK_START
from tests.support import files
from tests.support.commands import VLLM_BUILD
from tests.support.server import Server, load

# Tokenizers and SDKs are millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000, 20, 20)
# A shell's background job ignores Ctrl-C, and the programs that the tests interrupt would too.
signal.signal(signal.SIGINT, signal.default_int_handler)
if VLLM_BUILD != "gpu":
    sys.path.append(str(QUICK_START))

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "fuzz", settings.get_profile("seeded"), derandomize=False, max_examples=400, print_blob=True
)
settings.load_profile("fuzz" if os.environ.get("FUZZ") else "seeded")

_SERVICE_OPTIONS = {
    "api_keys",
    "admin_keys",
    "adapters",
    "max_sequences",
    "media_domains",
    "budget",
    "client_timeout",
}


def pytest_addoption(parser):
    parser.addoption("--engine", default="torch", help="The engine for tests/engines.")


@pytest.fixture
def start():
    """Starts servers around the scripted engine. The default model has Qwen3's template."""
    servers = []

    def start(path=None, *, context_length=8192, store=None, **settings):
        options = {name: settings.pop(name) for name in _SERVICE_OPTIONS & settings.keys()}
        model = load(path or files.qwen_folder(), **settings)
        servers.append(Server(model, context_length, store, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def server(start):
    return start()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """When tests run side by side, those that share a module's server stay in one process."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            if {"served", "servers"} & {*item.fixturenames}:
                item.add_marker(pytest.mark.xdist_group(item.module.__name__))
