"""The order of an update's steps, and what calls see of pauses, failures and sleep."""

import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from harness.processes import Tokenwire, wait_for
from tests.support.apis import ASK
from tests.support.commands import scripted_server
from tests.support.server import CHAT, HI, MESSAGES, begun, run
from tokenwire import (
    AbortedError,
    Admin,
    AsyncAdmin,
    AuthenticationError,
    Client,
    DeadlineExceededError,
    InternalError,
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnsupportedError,
)

ROOT = {"authorization": "Bearer root"}


@pytest.fixture
def server(start):
    return start(admin_keys=["root"], max_sequences=4)


@pytest.fixture
def admin(server):
    with Admin(server.target, api_key="root", timeout=30) as admin:
        yield admin


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def steps(server):
    return server.engine.weights.calls


def running(server, max_tokens=100, **options):
    return begun(server.client.chat_stream(HI, max_tokens=max_tokens, **options))


def test_an_update_takes_its_steps_in_order_and_names_the_weights(server, admin, steps):
    assert server.client.chat(HI, max_tokens=1).weights_version == "initial"
    assert admin.update_weights("new", version=7).weights_version == "7"
    assert steps == ["freeze and clear", "load new", "thaw"]
    assert server.client.get_model().weights_version == "7"
    assert server.client.complete("a", max_tokens=1).weights_version == "7"
    for path, body in {**ASK, "/v1/completions": {"prompt": "a"}}.items():
        server.say("Yes.")
        assert server.post(path, **body).json()["weights_version"] == "7"
        assert '"weights_version":"7"' in server.post(path, **body, stream=True).text
    assert admin.update_weights("new").weights_version == "update-2"


def test_each_choice_says_at_which_token_the_weights_changed(server, admin):
    pending, expected = running(server, 200, n=2), []
    for version in "ab":
        admin.pause()
        expected.append((server.engine.steps_taken, version))
        admin.update_weights("new", version)
        admin.resume()
        wait_for(lambda: server.engine.steps_taken > expected[-1][0] + 4, "more tokens")
    response = pending.result().response
    changes = zip(*(choice.weights_changes for choice in response.choices), strict=True)
    found = [(a.token_index + b.token_index, b.weights_version) for a, b in changes]
    assert (response.weights_version, found) == ("initial", expected)


@pytest.mark.parametrize("path", ASK)
@pytest.mark.parametrize("streams", [False, True])
def test_rest_replies_say_so_too(server, admin, pool, path, streams):
    limit = "max_tokens" if path in (CHAT, MESSAGES) else "max_output_tokens"
    body = {key: value for key, value in ASK[path].items() if key != "tools"}
    pending = pool.submit(server.post, path, **body | {limit: 60}, stream=streams)
    wait_for(lambda: server.engine.steps_taken, "a token")
    admin.pause()
    change = f'[{{"token_index":{server.engine.steps_taken},"weights_version":"b"}}]'
    admin.update_weights("new", "b")
    admin.resume()
    assert f'"weights_changes":{change}' in pending.result().text


def test_calls_wait_out_a_pause_within_their_deadlines_and_the_queue(server, admin, pool):
    assert admin.pause().pause_reason == server.client.get_model().pause_reason != ""
    with pytest.raises(DeadlineExceededError):
        server.client.chat(HI, timeout=0.2)
    wait_for(lambda: not server.metric("tokenwire_sequences"), "the place to be free")
    waiting = pool.submit(server.client.chat, HI, n=4, max_tokens=2)
    wait_for(lambda: server.metric("tokenwire_sequences") == 4, "the call to wait")
    with pytest.raises(OverloadedError):
        server.client.chat(HI)
    assert admin.update_weights("new", "b").pause_reason
    assert (server.engine.jobs, server.status(), server.metric("tokenwire_paused")) == ([], 200, 1)
    assert server.client.count("a") == 1
    assert not admin.resume().pause_reason
    assert waiting.result().weights_version == "b"


def test_a_pause_can_let_calls_finish_even_after_it_kept_them(server, admin, pool):
    pending = running(server)
    admin.pause("keep")
    pause = pool.submit(admin.update_weights, "new", mode="finish")
    reply = pending.result()
    assert (reply.usage.completion_tokens, list(reply.weights_changes)) == (100, [])
    assert pause.result().weights_version == "update-1"


def test_a_pause_can_abort_calls_and_the_client_does_not_repeat_them(server, admin, pool):
    with Client(server.target) as llm:
        pending = pool.submit(llm.chat, HI, max_tokens=5000)
        server.wait_until_busy()
        admin.pause("abort")
        assert server.engine.active_jobs == 0
        with pytest.raises(AbortedError, match="an admin aborted"):
            pending.result(10)


def test_a_folder_that_does_not_fit_changes_nothing(server, admin, steps):
    with pytest.raises(InvalidRequestError, match=r"^path: does not fit"):
        admin.update_weights("unfit")
    for options in ({"version": "a\nb"}, {"version": "a" * 257}, {"mode": "wait"}, {"path": ""}):
        with pytest.raises(InvalidRequestError, match=f"^{min(options)}: "):
            admin.update_weights(**{"path": "new", **options})
    assert (steps, server.client.chat(HI, max_tokens=1).weights_version) == ([], "initial")


def test_after_a_failed_load_nothing_is_served_until_an_update_succeeds(server, admin, steps):
    pending = running(server)
    with pytest.raises(InternalError, match="the disk went away"):
        admin.update_weights("broken", "bad")
    assert (server.status(), server.status("/health/live")) == (503, 200)
    assert "the disk went away" in server.post().json()["error"]["message"]
    for refused in (admin.resume, lambda: admin.pause("finish")):
        with pytest.raises(InvalidRequestError, match="the disk went away"):
            refused()
    with pytest.raises(InvalidRequestError, match="does not fit"):
        admin.update_weights("unfit")
    assert "thaw" not in steps
    assert not admin.update_weights("new", "good").pause_reason
    assert server.status() == 200
    assert [own.weights_version for own in pending.result().weights_changes] == ["good"]


def test_a_call_that_waits_on_an_update_fails_with_it(server, admin, pool):
    admin.pause()
    waiting = pool.submit(server.client.chat, HI, timeout=20)
    wait_for(lambda: server.metric("tokenwire_sequences"), "the call to wait")
    with pytest.raises(InternalError):
        admin.update_weights("broken")
    with pytest.raises(UnavailableError, match="the disk went away"):
        waiting.result()


def test_updates_take_turns_and_one_that_has_begun_outlives_its_caller(server, admin, pool, steps):
    server.engine.weights.may_load = False
    for path in ("first", "never begun"):
        with pytest.raises(DeadlineExceededError):
            admin.update_weights(path, path, timeout=0.5)
    second = pool.submit(admin.update_weights, "second", "second")
    wait_for(lambda: server.metric("tokenwire_active_calls") == 1, "the second to wait")
    assert steps == ["freeze and clear", "load first"]
    server.engine.weights.may_load = True
    assert second.result().weights_version == "second"
    assert steps[2:] == ["thaw", "freeze and clear", "load second", "thaw"]


def test_discarded_weights_are_not_served_after_waking(server, admin, steps):
    assert admin.sleep(discard_weights=True).is_asleep
    with pytest.raises(InvalidRequestError, match="wake its weights first"):
        admin.update_weights("new")
    assert "discarded" in admin.wake().pause_reason
    assert not admin.update_weights("new").pause_reason
    steps.clear()
    admin.sleep()
    admin.wake("weights")
    assert admin.update_weights("new").pause_reason == "the engine is asleep"
    assert not admin.wake("kv_cache").pause_reason
    assert steps == ["freeze", "sleep False", "wake ['weights']", "load new", "wake ['kv_cache']"]


def test_a_trainer_transfers_weights_over_vllms_routes_and_a_separate_gateway(server, steps):
    with Tokenwire("gateway", "--target", server.target) as gateway:

        def post(path, body=None):
            return httpx.post(gateway.url + path, json=body, headers=ROOT)

        assert post("/update_weights", {"update_info": {}}).status_code == 400
        post("/init_weight_transfer_engine", {"init_info": {"rank_offset": 1}}).raise_for_status()
        post("/start_weight_update").raise_for_status()
        assert post("/update_weights", {"update_info": {"broken": True}}).status_code == 500
        assert (post("/finish_weight_update").status_code, server.status()) == (400, 503)
        steps.clear()
        for path, body in (
            ("/pause?mode=keep", None),
            ("/start_weight_update", None),
            ("/update_weights", {"update_info": [{"names": ["a"]}]}),
            ("/finish_weight_update", {"weight_version": "9"}),
            ("/resume", None),
        ):
            post(path, body).raise_for_status()
        assert steps == [
            *("reset running external", "freeze and clear", "start"),
            *("receive [{'names': ['a']}]", "finish", "thaw"),
        ]
        assert server.client.get_model().weights_version == "9"
        assert post("/sleep?level=2").json()["is_asleep"]
        assert post("/wake_up?tags=weights").json()["is_asleep"]
        assert (
            post("/update_weights", {"path": "new", "version": 3}).json()["weights_version"] == "3"
        )
        assert post("/wake_up?tags=other").json()["error"]["param"] == "tags"
        assert not post("/wake_up").json()["pause_reason"]
        assert httpx.post(f"{gateway.url}/pause").status_code == 401


def test_a_transfer_that_was_left_halfway_is_never_served_and_can_be_repeated(server, steps):
    def post(path, **body):
        return server.http.post(path, json=body, headers=ROOT).status_code

    assert [post("/start_weight_update"), post("/update_weights", update_info={})] == [200, 200]
    assert [post("/resume"), post("/start_weight_update")] == [400, 200]
    assert steps[-2:] == ["finish", "start"]
    server.engine.weights.lacking = "it lacks all"
    assert (post("/finish_weight_update"), server.status()) == (400, 503)
    server.engine.weights.lacking = ""
    assert [post("/update_weights", update_info={}), post("/finish_weight_update")] == [200, 200]
    assert server.client.chat(HI, max_tokens=1).weights_version == "update-1"


def test_patches_do_not_mend_weights_that_were_left_halfway(server, admin):
    def start():
        return server.http.post("/start_weight_update", headers=ROOT)

    server.engine.weights.transfers_patches = True
    assert start().status_code == 200
    assert "patches need whole weights" in start().text
    assert not admin.update_weights("new").pause_reason
    assert start().status_code == 200


def test_a_reset_over_rest_has_vllms_defaults_and_no_reset_empties_a_shared_store_unasked(
    server, admin, steps
):
    for query in ("", "?reset_running_requests=true", "?reset_external=1"):
        assert server.http.post(f"/reset_prefix_cache{query}", headers=ROOT).json()["success"]
    admin.reset_prefix_cache()
    server.engine.weights.shares_cache = True
    admin.reset_prefix_cache()
    assert steps == [
        *("reset", "reset running", "reset external", "reset running external", "reset running")
    ]


def test_replicas_share_a_stores_prefixes_only_under_the_same_named_version(start):
    def salts(version):
        server, found = start(admin_keys=["root"]), []
        server.engine.weights.shares_cache = True
        with Admin(server.target, api_key="root") as admin:
            admin.update_weights("new", version)
        for salt in ("", "team"):
            server.client.chat(HI, max_tokens=1, cache_salt=salt)
            found.append(server.engine.jobs[-1].cache_salt)
        return found

    named, same, other, unnamed, also_unnamed = map(salts, ["a", "a", "b", None, None])
    assert named == same
    assert len({"", "team", *named, *other, *unnamed, *also_unnamed}) == 10


def test_no_call_is_kept_across_an_update_beside_a_shared_store(server, admin):
    server.engine.weights.shares_cache = True
    pending = running(server)
    with pytest.raises(UnsupportedError, match="mode: running calls cannot be kept"):
        admin.update_weights("new")
    assert admin.update_weights("new", "b", mode="finish").weights_version == "b"
    assert (pending.result().usage.completion_tokens, pending.result().weights_changes) == (100, [])


def test_an_engine_that_cannot_pause_says_so_and_goes_on(start):
    server = start(admin_keys=["root"])
    server.model.missing["pause"] = "it has ranks elsewhere"
    assert "ranks elsewhere" in server.http.post("/pause", headers=ROOT).text
    assert server.client.chat(HI, max_tokens=1).usage.completion_tokens == 1


def test_an_abort_ends_the_wait_of_a_pause_that_lets_calls_finish(server, admin, pool):
    pending, finishing = running(server, 8000), pool.submit(admin.pause, "finish")
    wait_for(lambda: server.metric("tokenwire_paused"), "the pause to begin")
    admin.pause("abort", timeout=10)
    assert finishing.result().pause_reason
    assert isinstance(pending.exception(), AbortedError)


def test_only_the_admin_key_pauses(server):
    async def pause(key):
        async with AsyncAdmin(server.target, api_key=key) as admin:
            return await admin.pause()

    with pytest.raises(AuthenticationError):
        run(pause("other"))
    assert not server.client.get_model().pause_reason
    assert run(pause("root")).pause_reason


def test_a_pause_is_not_a_stall(pool):
    options = ("--admin-key", "root", "--stall-timeout", 0.1)
    with scripted_server(*options) as served, Client(served.target) as llm:
        pending = begun(llm.chat_stream(HI, max_tokens=200))
        httpx.post(f"{served.url}/pause?mode=keep", headers=ROOT).raise_for_status()
        time.sleep(1.5)  # A stall of ten timeouts ends the server.
        assert served.status() == 200
        httpx.post(f"{served.url}/resume", headers=ROOT).raise_for_status()
        assert pending.result().usage.completion_tokens == 200
