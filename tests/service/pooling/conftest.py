import pytest

from harness.processes import MINILM
from tests.support.retrieval import MARCO, folder_of
from tests.support.server import Server, load


def _serving(name, **options):
    server = Server(load.__wrapped__(folder_of(name), engine="torch"), **options)
    yield server
    server.close()


@pytest.fixture(scope="package")
def embedder():
    yield from _serving(MINILM)


@pytest.fixture(scope="package")
def reranker():
    yield from _serving(MARCO)


@pytest.fixture
def guarded():
    yield from _serving(MINILM, api_keys=["key"], max_sequences=4)


@pytest.fixture
def on_torch():
    servers = []

    def start(folder, **settings):
        servers.append(Server(load.__wrapped__(folder, engine="torch", **settings)))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
