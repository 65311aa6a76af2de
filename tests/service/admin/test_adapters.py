"""Who may load adapters, how requests pick one, and when the engine may drop it."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import httpx
import pytest

from harness.processes import Tokenwire, wait_for
from tests.support import files
from tests.support.apis import ASK
from tests.support.programs import grpcurl_text
from tests.support.scripted import HANG
from tests.support.server import HI, run
from tokenwire import (
    Admin,
    AsyncAdmin,
    AuthenticationError,
    Client,
    InvalidRequestError,
    ModelNotFoundError,
    UnsupportedError,
)
from tokenwire_server.chat.job import Adapter

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


class Host(set):
    """The adapters that the scripted engine holds."""

    removal_obstacle = ""

    def stage(self, name, number, source):
        if source == "bad":
            raise InvalidRequestError("is bad", field="path")
        return Adapter(name, number, files.new_folder())

    async def add(self, adapter):
        super().add(adapter)

    async def remove(self, adapter):
        super().remove(adapter)

    def __bool__(self):
        return True


def bearer(key):
    return {"authorization": f"Bearer {key}"}


@pytest.fixture
def server(start):
    server = start(api_keys=["user"], admin_keys=["root"], adapters=Host())
    server.say("Yes.")
    return server


@pytest.fixture
def admin(server):
    with Admin(server.target, api_key="root") as admin:
        yield admin


@pytest.fixture
def llm(server):
    with Client(server.target, api_key="user") as llm:
        yield llm


def test_only_the_admin_key_opens_it(server, start):
    for key in (None, "user"):
        with (
            Admin(server.target, api_key=key) as other,
            pytest.raises(AuthenticationError, match="admin"),
        ):
            other.load_adapter("a", "x")
    for path in (LOAD, UNLOAD):
        assert server.http.post(path, json={}, headers=bearer("user")).status_code == 401
    with Admin(start().target) as open_server, pytest.raises(UnsupportedError, match="--admin-key"):
        open_server.unload_adapter("a")
    assert not len(server.engine.adapters)


def test_an_engine_without_adapters_says_so(start):
    with (
        Admin(start(admin_keys=["k"]).target, api_key="k") as admin,
        pytest.raises(UnsupportedError, match="adapters is not"),
    ):
        admin.load_adapter("a", "x")


@pytest.mark.programs
def test_grpcurl_needs_only_the_admin_key(server, llm):
    call = (
        "-d",
        '{"name": "a", "path": "x"}',
        server.target,
        "tokenwire.v1.AdminService/LoadAdapter",
    )
    grpcurl_text("-plaintext", "-H", "authorization: Bearer root", *call)
    assert [own.name for own in llm.list_models()] == ["test", "a"]


@pytest.mark.parametrize("path", ASK)
def test_every_api_picks_an_adapter_by_model(server, admin, path):
    admin.load_adapter("sql", "x")
    for name, adapter in (("sql", next(iter(server.engine.adapters))), ("test", None)):
        reply = server.http.post(path, json=ASK[path] | {"model": name}, headers=bearer("user"))
        assert (reply.json()["model"], server.engine.jobs[-1].adapter) == (name, adapter)


def test_adapters_are_listed_with_their_parent(server, admin, llm):
    admin.load_adapter("a/b", "x")
    assert [(own.name, own.parent) for own in llm.list_models()] == [("test", ""), ("a/b", "test")]
    cards = server.http.get("/v1/models", headers=bearer("user")).json()["data"]
    assert [(own["id"], own["parent"]) for own in cards] == [("test", None), ("a/b", "test")]
    assert server.http.get("/v1/models/a/b", headers=bearer("user")).json() == cards[1]
    assert llm.complete("Hi", model="a/b").response.model == "a/b"
    assert llm.tokenize("Hi", model="a/b") == llm.tokenize("Hi")


def test_unloading_refuses_new_calls_and_waits_for_those_on_any_of_its_weights(server, admin, llm):
    admin.load_adapter("a", "x")
    server.engine.script = [HANG]
    with ThreadPoolExecutor(1) as pool:
        with llm.chat_stream(HI, model="a"):
            server.wait_until_busy()
            old = server.engine.jobs[-1].adapter
            assert admin.load_adapter("a", "y")
            unloading = pool.submit(admin.unload_adapter, "a")
            wait_for(lambda: server.engine.adapters == {old}, "the new weights to go")
            with pytest.raises(ModelNotFoundError):
                llm.chat(HI, model="a")
            assert old.folder.exists()
            assert not unloading.done()
        unloading.result()
    assert (len(server.engine.adapters), old.folder.exists()) == (0, False)


def test_a_refused_load_keeps_the_earlier_weights(server, admin, llm):
    admin.load_adapter("a", "x")
    for name, path, field in (
        ("a", "bad", "path"),
        ("a", "", "path"),
        ("test", "x", "name"),
        ("a\n", "x", "name"),
    ):
        with pytest.raises(InvalidRequestError) as error:
            admin.load_adapter(name, path)
        assert error.value.field == field
    llm.chat(HI, model="a")
    assert server.engine.adapters == {server.engine.jobs[-1].adapter}


def test_the_async_admin(server):
    async def load_and_unload():
        async with AsyncAdmin(server.target, api_key="root") as admin:
            replaced = [await admin.load_adapter("a", "x") for _ in "12"]
            await admin.unload_adapter("a")
            with pytest.raises(ModelNotFoundError):
                await admin.unload_adapter("a")
            return replaced

    assert (run(load_and_unload()), len(server.engine.adapters)) == ([False, True], 0)


def test_vllms_routes_work_through_a_separate_gateway(server):
    with Tokenwire("gateway", "--target", server.target) as gateway:

        def post(path, key="root", **body):
            return httpx.post(gateway.url + path, json=body, headers=bearer(key))

        assert post(LOAD, "user", lora_name="a", lora_path="x").status_code == 401
        assert post(LOAD, lora_name="a", lora_path="bad").json()["error"]["param"] == "lora_path"
        assert post(LOAD, lora_name="a", lora_path="x").text.startswith("Success")
        assert [post(UNLOAD, lora_name="a").status_code for _ in "12"] == [200, 404]


@pytest.mark.parametrize(("workers", "left"), [(1, 0), (2, 1)])
def test_the_engine_keeps_an_adapter_unless_every_worker_has_let_it_go(
    server, admin, workers, left
):
    admin.load_adapter("a", "x")
    with patch.object(server.service.workers, "size", workers):  # A second one would be lost.
        admin.unload_adapter("a")
    assert len(server.engine.adapters) == left


def test_an_engine_that_cannot_drop_adapters_refuses_to_unload_or_replace_one(server, admin, llm):
    server.engine.adapters.removal_obstacle = "it keeps them"
    admin.load_adapter("a", "x")
    with pytest.raises(UnsupportedError, match="'a' cannot be replaced: it keeps them"):
        admin.load_adapter("a", "x")
    with pytest.raises(UnsupportedError, match="'a' cannot be unloaded: it keeps them"):
        admin.unload_adapter("a")
    assert (llm.chat(HI, model="a").text, len(server.engine.adapters)) == ("Yes.", 1)


def test_a_load_waits_for_an_update_of_the_weights(server, admin):
    server.engine.weights.may_load = False
    with ThreadPoolExecutor() as pool:
        update = pool.submit(admin.update_weights, "new")
        wait_for(lambda: "load new" in server.engine.weights.calls, "the update")
        load = pool.submit(admin.load_adapter, "a", "x")
        with pytest.raises(TimeoutError):
            load.result(0.5)
        server.engine.weights.may_load = True
        assert (update.result().weights_version, load.result()) == ("update-1", False)
