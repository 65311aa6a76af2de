"""These tests run once for each real engine: pytest tests/engines --engine torch|vllm."""

import pytest

from tests.support.adapters import adapter_folder, adapter_weights, base_model
from tests.support.commands import real_server
from tokenwire import Client


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("--engine")


@pytest.fixture(scope="session")
def tiny_server(engine):
    """The tiny chat model, shared by several files. On vLLM it has two workers and two adapters."""
    options = ("--admin-key", "root", "--drain-grace", 600)
    if engine == "vllm":
        first, wide = adapter_weights(1), adapter_weights(2, 24)
        options += ("--workers", 2, "--lora", f"first={adapter_folder(first)}")
        options += ("--lora-modules", f"wide={adapter_folder(wide, rank=24)}")
    flags = ("--max-loras", 4, "--disable-log-stats")
    with real_server(engine, base_model(), *options, flags=flags) as server:
        yield server


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The shared server lasts to the end of the run, so it starts as late as it can."""
    items.sort(
        key=lambda item: (
            "tiny_server" in item.fixturenames,
            bool(item.get_closest_marker("ends_server")),
        )
    )


@pytest.fixture
def llm(served):
    """It reaches every worker of a server that has several."""
    with Client(served.target, connections=16) as client:
        yield client
