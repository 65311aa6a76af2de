"""A cache hit tells one caller what another sent, so keys and salts keep every cache apart."""

import pytest

from tests.support.apis import ignored
from tests.support.examples import user
from tests.support.pictures import png, seeing_tokenizer
from tests.support.server import CHAT, MESSAGES, RESPONSES
from tokenwire import Client, InvalidRequestError

TWO = ("first", "second")


def post(server, key, path, **body):
    response = server.http.post(path, json=body, headers={"authorization": f"Bearer {key}"})
    assert response.status_code == 200, response.text
    assert "cache_salt" not in ignored(response)


def rpc(method, *arguments, **options):
    def call(server, key, chat, salt):
        with Client(server.target, api_key=key) as llm:
            getattr(llm, method)(chat, *arguments, cache_salt=salt, **options)

    return call


def route(path, field="messages", **body):
    def call(server, key, chat, salt):
        post(server, key, path, **{field: chat}, cache_salt=salt, **body)

    return call


FILLING_THE_PROMPT_CACHE = {
    "Chat": rpc("chat", max_tokens=1),
    "TokenizeChat": rpc("tokenize_chat"),
    "DetokenizeChat": rpc("detokenize_chat", [5]),
    CHAT: route(CHAT, max_tokens=1),
    RESPONSES: route(RESPONSES, "input", max_output_tokens=16),
    MESSAGES: route(MESSAGES, max_tokens=1),
    "count_tokens": route(f"{MESSAGES}/count_tokens"),
    "/tokenize": route("/tokenize"),
}


@pytest.mark.parametrize("name", FILLING_THE_PROMPT_CACHE)
def test_the_prompt_cache_hits_only_for_the_same_key_and_salt(start, name):
    server, chat = start(api_keys=TWO), [user(f"A secret question for {name}")]

    def is_hit(key, salt):
        before = server.model.renderer.cache.misses
        FILLING_THE_PROMPT_CACHE[name](server, key, chat, salt)
        return server.model.renderer.cache.misses == before

    callers = [(key, salt) for key in TWO for salt in ("", "a")]
    assert [is_hit(*caller) for caller in callers] == [False] * 4
    assert [is_hit(*caller) for caller in callers] == [True] * 4


def engine_salt(server, key, method="chat", salt=""):
    with Client(server.target, api_key=key) as llm:
        prompt = [user("Hi")] if method == "chat" else "Hi"
        getattr(llm, method)(prompt, max_tokens=1, cache_salt=salt)
    return server.engine.jobs[-1].cache_salt


@pytest.mark.parametrize("method", ["chat", "complete"])
def test_no_key_can_reach_the_salt_that_the_engine_has_for_another(start, method):
    server = start(api_keys=TWO)
    theirs = engine_salt(server, "first", method)
    tries = [engine_salt(server, "second", method, salt) for salt in ("", theirs, "first")]
    assert len({theirs, *tries}) == 4
    assert "first" not in theirs
    assert engine_salt(start(api_keys=["third", "first"]), "first", method) == theirs


@pytest.mark.parametrize("keys", [(), ["first"], ["first", "first"]])
def test_one_key_or_none_adds_no_salt(start, keys):
    server = start(api_keys=keys, admin_keys=["admin"])
    assert [engine_salt(server, "first", salt=salt) for salt in ("", "a")] == ["", "a"]


def test_an_image_is_cached_for_each_key(start):
    server, chat = start(seeing_tokenizer(), api_keys=TWO), [user([png(seed=404)])]
    before = server.model.images.misses
    for key in (*TWO, *TWO):
        rpc("tokenize_chat")(server, key, chat, "")
    assert server.model.images.misses == before + 2


def test_a_bad_salt_is_refused_wherever_one_is_taken(start):
    with pytest.raises(InvalidRequestError, match="at most 128") as caught:
        rpc("tokenize_chat")(start(api_keys=TWO), "first", [user("Hi")], "a" * 129)
    assert caught.value.field == "cache_salt"
