"""A front end's duties in a split prefill and decode. tests/engines moves a real cache."""

from contextlib import nullcontext

import httpx
import pytest

from harness.processes import Tokenwire
from tests.support.apis import ASK
from tests.support.examples import user
from tests.support.pictures import data_url, png, seeing_tokenizer
from tests.support.scripted import HANG
from tests.support.server import CHAT, COMPLETIONS, HI, RESPONSES, events
from tokenwire import Client, ContextLengthError, OverloadedError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Ending, Step

PREFILL = {"do_remote_decode": True, "remote_host": None}
DECODE = {"do_remote_prefill": True, "remote_block_ids": [[1, 2]]}
BODIES = ASK | {COMPLETIONS: {"prompt": "Hi"}}


@pytest.fixture
def connected(start):
    def connected(**options):
        server = start(**options)
        del server.model.missing[Capability.KV_TRANSFER]
        server.engine.script = [Step([5], ending=Ending(DECODE, b""))]
        return server

    return connected


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_api_takes_and_returns_the_object(connected, path, streams):
    server = connected()
    reply = server.post(path, **BODIES[path], kv_transfer_params=PREFILL, stream=streams)
    bodies = [each for each in events(reply) if each != "[DONE]"] if streams else [reply.json()]
    found = [body.get("response", body).get("kv_transfer_params") for body in bodies]
    (params,) = filter(None, found)
    assert DECODE.items() < params.items()
    (job,) = server.engine.jobs
    assert (job.kv_transfer, job.sampling.max_tokens) == (PREFILL, 1)
    server.say("Hi")
    server.post(path, **BODIES[path], kv_transfer_params=params).raise_for_status()
    assert (server.engine.jobs[-1].kv_transfer, server.engine.declined) == (DECODE, [])


def test_a_server_without_a_connector_refuses_it(server):
    with pytest.raises(UnsupportedError, match="kv_transfer_params: kv_transfer is not supported"):
        server.client.chat(HI, kv_transfer_params=PREFILL)
    assert server.post(kv_transfer_params={}, max_tokens=1).is_success


def test_only_the_first_choice_fetches_the_cache(connected):
    (server := connected()).say("Hi")
    server.client.chat(HI, n=3, kv_transfer_params=DECODE)
    assert [job.kv_transfer for job in server.engine.jobs] == [DECODE, None, None]


def test_the_cache_of_another_prompt_is_declined_and_the_reply_is_still_made(connected):
    server = connected()
    params = server.client.chat(HI, kv_transfer_params=PREFILL).kv_transfer_params
    server.say("Hi")
    for wrong in (params, DECODE | {"prompt_token_ids": [1, 2]}):
        assert server.client.chat([user("Bye")], kv_transfer_params=wrong).text == "Hi"
        assert server.engine.jobs[-1].kv_transfer is None
    assert server.engine.declined == [DECODE] * 2


def test_a_refused_decode_frees_the_prefills_blocks_and_is_not_tried_again(connected):
    server = connected(max_sequences=1, api_keys=["sesame"])
    assert server.post(kv_transfer_params=DECODE).status_code == 401
    assert server.engine.declined == []
    server.engine.script = [HANG]
    with Client(server.target, api_key="sesame") as llm:
        with pytest.raises(ContextLengthError):
            llm.chat(HI, max_tokens=10**6, kv_transfer_params=DECODE)
        with llm.chat_stream(HI):
            server.wait_until_busy()
            with pytest.raises(OverloadedError):
                llm.chat(HI, kv_transfer_params=DECODE)
    assert server.engine.declined == [DECODE] * 2


@pytest.mark.parametrize("is_separate", [False, True])
def test_each_kind_of_refusal_over_http_frees_the_blocks_once(connected, is_separate):
    server = connected()
    refusals = [
        *((path, body | {"stream": "maybe"}, {}) for path, body in BODIES.items()),
        *((path, body | {"temperature": 9}, {}) for path, body in BODIES.items()),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_elsewhere"}, {}),
        ("/inference/v1/generate", {"token_ids": []}, {}),
        (CHAT, {"messages": HI}, {"x-data-parallel-rank": "first"}),
    ]
    separate = Tokenwire("gateway", "--target", server.target) if is_separate else None
    with separate or nullcontext(server) as gateway:
        for count, (path, body, headers) in enumerate(refusals, 1):
            body = body | {"kv_transfer_params": DECODE}
            assert httpx.post(gateway.url + path, json=body, headers=headers).is_client_error
            assert server.engine.declined == [DECODE] * count, (path, body)
        assert httpx.post(f"{gateway.url}{CHAT}/render", json=body | {"messages": 1}).is_error
    assert len(server.engine.declined) == len(refusals)


def test_the_cache_is_fetched_though_the_two_servers_salt_differently(connected):
    prefill, decode = connected(api_keys=["old", "new"]), connected(api_keys=["new"])
    with Client(prefill.target, api_key="new") as llm:
        params = llm.chat(HI, kv_transfer_params=PREFILL).kv_transfer_params
    with Client(decode.target, api_key="new") as llm:
        llm.chat(HI, kv_transfer_params=params, max_tokens=1)
    (first,), (second,) = prefill.engine.jobs, decode.engine.jobs
    assert first.cache_salt != second.cache_salt
    assert second.kv_transfer == DECODE


def test_an_images_size_is_part_of_the_prompt_even_if_the_ids_are_the_same(connected):
    def chat(detail):
        image = {"url": data_url(png(64, 64)), "detail": detail}
        return [user([{"type": "image_url", "image_url": image}])]

    server = connected(path=seeing_tokenizer())
    params = server.client.chat(chat("high"), kv_transfer_params=PREFILL).kv_transfer_params
    for detail in ("high", "low"):
        server.client.chat(chat(detail), kv_transfer_params=params, max_tokens=1)
    _, same, other = server.engine.jobs
    assert list(same.prompt.ids) == list(other.prompt.ids)
    assert (same.kv_transfer, other.kv_transfer) == (DECODE, None)
