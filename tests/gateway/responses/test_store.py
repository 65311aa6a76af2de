"""Stored responses: in the process, in Redis, and nowhere."""

import asyncio
import hashlib
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from harness.processes import ROOT, Tokenwire, wait_for
from tests.support import programs
from tests.support.server import RESPONSES, events, run
from tokenwire_server.gateway import open_store
from tokenwire_server.gateway.responses.store import MemoryStore
from tokenwire_server.startup import StartupError


def create(server, **fields):
    server.say("Noted.")
    return server.post(RESPONSES, **{"input": "Hi", **fields})


def test_a_chain_of_responses_is_one_conversation(server):
    first = create(server, input="One.", instructions="Old rule.").json()
    second = events(create(server, input="Two.", previous_response_id=first["id"], stream=True))[
        -1
    ]["response"]
    assert server.http.get(f"{RESPONSES}/{second['id']}").json() == second
    assert server.http.get(f"{RESPONSES}/{second['id']}?stream=true").status_code == 400
    assert server.http.delete(f"{RESPONSES}/{first['id']}").json()["deleted"]
    create(server, input="Three.", previous_response_id=second["id"])
    chat = [{"role": role, "content": text} for text in ("One.", "Two.", "Three.")
            for role, text in (("user", text), ("assistant", "Noted."))]  # fmt: skip
    assert list(server.engine.jobs[-1].prompt.ids) == list(
        server.client.tokenize_chat(chat[:-1]).token_ids
    )
    assert server.http.get(f"{RESPONSES}/{first['id']}").status_code == 404


def test_an_item_is_found_by_reference(server):
    (item,) = create(server).json()["output"]
    asked = {"role": "user", "content": "So?"}
    create(
        server,
        input=[asked, {"type": "item_reference", "id": item["id"]}, {"id": item["id"]}, asked],
    )
    assert server.last_prompt().count("Noted.") == 2
    response = create(server, input=[{"type": "item_reference", "id": item["id"] + "1"}])
    assert (response.status_code, response.json()["error"]["param"]) == (404, "input[0].id")


def test_references_cannot_multiply_a_request_past_its_limit(start):
    server = start(context_length=10**6)
    server.engine.script = [[*server.ids(" word") * 5000, server.eos]]
    (item,) = server.post(RESPONSES, input="Hi").json()["output"]
    assert server.post(RESPONSES, input=[{"id": item["id"]}] * 5000).status_code == 413


def test_only_the_key_that_made_it_sees_it(start):
    server = start(api_keys=["mine", "theirs"])
    server.http.headers["authorization"] = "Bearer mine"
    made = create(server).json()["id"]
    server.http.headers["authorization"] = "Bearer theirs"
    place = f"{RESPONSES}/{made}"
    for response in (
        server.http.get(place),
        server.http.delete(place),
        create(server, previous_response_id=made),
    ):
        assert response.status_code == 404
    assert server.http.get(place, headers={"authorization": "bearer mine"}).status_code == 200


@pytest.mark.parametrize(
    ("store", "fields", "why"),
    [
        (lambda: open_store("none"), {"store": True}, "--response-store none"),
        (lambda: open_store("memory"), {"store": False}, "store set to false"),
        (lambda: MemoryStore(100), {}, "this server keeps only"),
    ],
)
def test_a_miss_says_why(start, store, fields, why):
    server = start(store=store())
    made = create(server, **fields).json()
    error = create(server, previous_response_id=made["id"]).json()["error"]
    assert (made["store"], error["param"]) == (False, "previous_response_id")
    assert why in error["message"]


def test_memory_is_bounded_in_bytes_and_age(start):
    server = start(store=MemoryStore(5000))
    ids = [create(server).json()["id"] for _ in range(12)]
    statuses = [server.http.get(f"{RESPONSES}/{own}").status_code for own in ids]
    assert (statuses[0], statuses[-1], statuses) == (404, 200, sorted(statuses, reverse=True))
    brief = start(store=MemoryStore(5000, max_seconds=0.05))
    made = create(brief).json()
    assert made["store"]
    wait_for(lambda: brief.http.get(f"{RESPONSES}/{made['id']}").status_code == 404, "expiry")


def test_version_1_of_the_stored_format_opens(start):
    """The sample also has version 1 of a packed thought, as its only copy of that thought."""
    server = start(store=(store := open_store("memory")))
    made = "resp_" + "0123456789abcdef" * 2
    key = f"tokenwire:responses:{hashlib.sha256(b'').hexdigest()}:{made}"
    run(store.put(key, (ROOT / "tests/data/stored-response-v1.json").read_bytes()))
    assert (
        server.http.get(f"{RESPONSES}/{made}").json()["output"][0]["content"][0]["text"]
        == "It is noon."
    )
    create(server, input=[], previous_response_id=made)
    assert all(
        text in server.last_prompt() for text in ("What time", "Ask the clock é.", "12:00", "noon")
    )


@pytest.mark.parametrize("url", ["http://:secret@localhost", "redis://:secret@localhost?typo=1"])
def test_a_wrong_url_stops_start_up_without_showing_it(url):
    with pytest.raises(StartupError, match="must be memory, none, or a redis://") as caught:
        open_store(url)
    assert "secret" not in str(caught.value)


@contextmanager
def redis_at(path):
    command = [programs.find("redis-server"), "--port", "0", "--unixsocket", path, "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=path.parent) as process:
        try:
            wait_for(lambda: _is_listening(path), "Redis")
            yield
        finally:
            process.terminate()


def _is_listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


@pytest.mark.programs
def test_redis_takes_a_whole_batch_of_responses_at_once(tmp_path):
    async def save_and_read():
        keys = [f"key {number}" for number in range(1024)]
        assert all(await asyncio.gather(*(store.put(key, key.encode()) for key in keys)))
        assert await asyncio.gather(*map(store.get, keys)) == [key.encode() for key in keys]

    store = open_store(f"unix://{tmp_path / 'redis'}")
    with redis_at(tmp_path / "redis"):
        run(save_and_read())


@pytest.mark.programs
def test_redis_is_shared_and_may_be_down(start, tmp_path):
    path = tmp_path / "redis"
    server = start(store=open_store(f"unix://{path}"), api_keys=["key"])
    server.http.headers["authorization"] = "Bearer key"
    with (
        Tokenwire(
            "gateway", "--target", server.target, "--response-store", f"unix://{path}"
        ) as gateway,
        httpx.Client(base_url=gateway.url, headers=server.http.headers) as http,
    ):
        with redis_at(path):
            made = create(server, input="One.").json()
            assert http.get(f"{RESPONSES}/{made['id']}").json() == made
            assert (
                http.get(
                    f"{RESPONSES}/{made['id']}", headers={"authorization": "Bearer no"}
                ).status_code
                == 401
            )
            assert http.post(
                RESPONSES, json={"input": "Two.", "previous_response_id": made["id"]}
            ).is_success
            assert "One." in server.last_prompt()
        assert create(server).json()["store"] is False
        assert create(server, store=True).status_code == 503
        assert events(create(server, store=True, stream=True))[-1]["type"] == "response.failed"
        assert create(server, previous_response_id=made["id"]).status_code == 503
        with redis_at(path):
            assert http.post(RESPONSES, json={"input": "Hi"}).json()["store"] is True
