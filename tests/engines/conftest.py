"""These tests run once for each real engine: pytest tests/engines --engine torch|vllm."""

import pytest

from tokenwire import Client


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("--engine")


@pytest.fixture
def llm(served):
    """It reaches every worker of a server that has several."""
    with Client(served.target, connections=16) as client:
        yield client
