"""Keys with names: what they share, how they are rotated, and how their calls take turns."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.processes import Tokenwire, wait_for
from tests.support.commands import scripted_server
from tests.support.scripted import HANG
from tests.support.server import CHAT, HI, RESPONSES, run
from tokenwire import AuthenticationError, Client, OverloadedError
from tokenwire_server.gateway import open_store
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.keys import Keys
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.memory.turns import Turns

KEYS = {"old": "search", "new": "search", "other": "ads", "lone": ""}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_only_keys_of_one_name_share_a_cache(start):
    server, salts = start(api_keys=KEYS), {}
    for key in KEYS:
        with Client(server.target, api_key=key) as llm:
            llm.chat(HI, max_tokens=3)
            assert llm.get_model().team == KEYS[key]
        salts[key] = server.engine.jobs[-1].cache_salt
    assert salts["old"] == salts["new"]
    assert len(set(salts.values())) == 3
    assert server.service.metrics.team_tokens["search", "completion"] == 6


@pytest.mark.parametrize(
    ("later", "is_shared"),
    [
        ({"new": "search"}, True),
        ({"old": "renamed"}, True),
        ({"new": "ads"}, False),
        ({"new": ""}, False),
    ],
)
def test_only_the_same_team_inherits_the_cache_when_the_keys_change(later, is_shared):
    def salt(key):
        return keys.private_salt(keys.check(Caller(f"Bearer {key}")), "")

    keys = Keys({"old": "search"}, admin_keys=["root"])
    before = salt("old")
    assert before == "" != salt("root")
    keys.replace(later)
    assert (salt(*later) == before) == is_shared


def test_a_team_shares_its_responses_and_keeps_those_from_before_it_had_a_name(start):
    store = open_store("memory")
    before, server = start(api_keys=list(KEYS), store=store), start(api_keys=KEYS, store=store)

    def create(url, key):
        body = {"input": "Hi", "max_output_tokens": 2}
        return httpx.post(url + RESPONSES, json=body, headers=bearer(key)).json()["id"]

    def readers(url, response_id):
        path = f"{url}{RESPONSES}/{response_id}"
        return {key for key in KEYS if httpx.get(path, headers=bearer(key)).is_success}

    earlier, later = create(before.url, "old"), create(server.url, "old")
    # These are the names in the store that every later release must look under.
    for owner, response_id in (
        (hashlib.sha256(b"old").hexdigest(), earlier),
        ("team:search", later),
    ):
        assert run(store.get(f"tokenwire:responses:{owner}:{response_id}"))
    assert readers(server.url, earlier) == readers(server.url, later) == {"old", "new"}
    assert httpx.delete(f"{server.url}{RESPONSES}/{earlier}", headers=bearer("new")).is_success
    with Tokenwire("gateway", "--target", server.target) as gateway:
        assert readers(gateway.url, create(gateway.url, "new")) == {"old", "new"}


def test_the_key_file_is_followed_and_a_broken_one_changes_nothing(tmp_path):
    def works(key):
        return httpx.get(f"{server.url}/v1/models", headers=bearer(key)).is_success

    (file := tmp_path / "keys").write_text("old search\n")
    with scripted_server("--api-key-file", file, "--admin-key", "root", "--workers", 2) as server:
        for count, broken in enumerate(["", "new two names", "root search"], 1):
            file.write_text(broken)
            wait_for(lambda n=count: server.output.count("stay as they were") == 2 * n, "the log")
            assert works("old")
        file.write_bytes(b"\xef\xbb\xbfnew\tsearch # since May\r\n")
        wait_for(lambda: server.output.count("key file has changed") == 2, "both workers")
        assert (works("old"), works("new")) == (False, True)
        assert "team=search" in server.output
        metrics = httpx.get(f"{server.url}/metrics", headers=bearer("new")).text
        assert 'status="OK",team="search"}' in metrics


def test_a_chat_goes_before_another_teams_backlog(start):
    server = start(api_keys=KEYS)
    server.service.admission.places.size = server.service.admission.most_at_once = 2
    server.engine.pace = 0.02
    with (
        Client(server.target, api_key="old") as batch,
        Client(server.target, api_key="other") as chat,
        ThreadPoolExecutor(100) as pool,
    ):
        backlog = [pool.submit(batch.chat, HI, max_tokens=2) for _ in range(100)]
        wait_for(lambda: server.service.admission.open.total > 60, "the backlog")
        for _ in range(3):
            chat.chat(HI, max_tokens=2)
        assert sum(not call.done() for call in backlog) > 30


def test_a_queue_that_one_team_has_filled_refuses_only_that_team(start):
    server = start(api_keys=KEYS, budget=Budget(4 << 20))
    server.service.admission.places.size, server.engine.script = 1, [HANG]
    with Client(server.target, api_key="old", max_retries=0) as batch:
        streams = [batch.chat_stream(HI) for _ in range(100)]
        wait_for(lambda: server.service.metrics.calls["ChatStream", "RESOURCE_EXHAUSTED"], "a 429")
        with pytest.raises(OverloadedError):
            batch.chat(HI)
        waiting = server.service.admission.open.total
        with Client(server.target, api_key="other") as chat, chat.chat_stream(HI):
            wait_for(lambda: server.service.admission.open.total > waiting, "the chat to queue")
        for stream in streams:
            stream.close()


def test_a_batch_that_fills_max_sequences_refuses_only_its_own_team(start):
    server = start(api_keys=KEYS, max_sequences=4)
    server.engine.pace = 0.02
    with (
        Client(server.target, api_key="old", max_retries=0) as batch,
        Client(server.target, api_key="other", max_retries=0) as chat,
        batch.complete_stream(["Hi"] * 400, max_tokens=10),
    ):
        server.wait_until_busy(4)
        assert chat.chat(HI, max_tokens=2).finish_reason == "length"
        assert server.service.admission.open.total > 100
        hanging = []
        server.engine.script_for = lambda job: hanging.append(job) or [HANG]
        wait_for(lambda: len(hanging) == 4, "jobs that hang to fill the server")
        with pytest.raises(OverloadedError):
            batch.chat(HI)


def test_a_batch_goes_on_beside_a_call_that_keeps_a_place(start):
    server = start(max_sequences=4)
    server.engine.script_for = lambda job: [HANG] if job.sampling.max_tokens > 2 else [[5], [5]]
    server.engine.pace = 0.02
    with server.client.complete_stream(["Hi"] * 40, max_tokens=2) as batch, ExitStack() as stack:
        next(chunks := iter(batch))
        # It waits in the queue, so it gets a place between two of the batch's.
        pool = stack.enter_context(ThreadPoolExecutor(1))
        llm = stack.enter_context(Client(server.target))
        pool.submit(list, llm.chat_many([HI], max_tokens=9))
        wait_for(lambda: any(job.sampling.max_tokens == 9 for job in server.engine.jobs), "its job")
        list(chunks)
        assert len(batch.reply().choices) == 40


def test_a_chat_starts_beside_a_batch_whose_reply_takes_most_of_the_budget(start):
    server = start(api_keys=KEYS, budget=Budget(64 << 20))
    server.engine.script_for = lambda job: [HANG] if job.sampling.logprobs == 0 else [[server.eos]]
    with ThreadPoolExecutor(1) as pool, Client(server.target, api_key="old") as trainer:
        pool.submit(trainer.complete, ["Hi"] * 4, n=16, max_tokens=4000, logprobs=0)
        server.wait_until_busy(64)
        assert server.service.budget.used >= server.service.budget.largest
        with Client(server.target, api_key="other", timeout=20) as chat:
            assert chat.chat(HI, max_tokens=8000).finish_reason == "stop"
    wait_for(lambda: not server.service.budget.held_by_vast_replies.total, "its memory to be free")


@given(st.lists(st.sampled_from("abc"), max_size=60))
def test_waiting_teams_are_served_in_turn_and_each_in_its_own_order(arrivals):
    turns = Turns()
    order = sorted((turns.take(team, 1), number, team) for number, team in enumerate(arrivals))
    for position in range(len(order)):
        done, left = order[:position], {team for *_, team in order[position:]}
        counts = [sum(each == team for *_, each in done) for team in left]
        assert max(counts) - min(counts) <= 1
    for team in "abc":
        numbers = [number for _, number, each in order if each == team]
        assert numbers == sorted(numbers)


def test_a_password_is_a_key_and_an_admins_also_generates(start):
    server = start(api_keys=["sesame"], admin_keys=["root"])

    def statuses(password):
        with httpx.Client(base_url=server.url.replace("//", f"//trl:{password}@")) as http:
            chat = http.post(CHAT, json={"messages": HI, "max_tokens": 1})
            return chat.status_code, http.post("/resume").status_code

    assert list(map(statuses, ["root", "sesame", "wrong"])) == [(200, 200), (200, 401), (401, 401)]
    assert (
        server.http.get("/v1/models", headers={"authorization": "Basic é".encode()}).status_code
        == 401
    )
    with Client(server.target) as llm, pytest.raises(AuthenticationError):
        llm.count("the")
