"""These tests run once for each real engine: pytest tests/engines --engine torch|vllm."""

import pytest

from tokenwire import Client


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("--engine")


@pytest.fixture
def llm(served):
    with Client(served.target) as client:
        yield client
