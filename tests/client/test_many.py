"""`chat_many` and shared streams, on both clients."""

import asyncio
import itertools
import subprocess
import sys
from contextlib import closing

import pytest

import tokenwire
from harness.processes import free_port, wait_for
from tests.support.examples import user
from tests.support.garbage import no_more_of
from tests.support.prompts import spelled
from tests.support.scripted import HANG
from tests.support.server import HI, assert_idle, run
from tokenwire import AsyncClient, ChatReply, Client
from tokenwire._calls import PreparedCall
from tokenwire.wire.multiplex import SharedCall
from tokenwire_server.rpc.chat_many.stream import _Stream


def blocking(target, items, settings=None, **options):
    with Client(target, **settings or {}) as llm, closing(llm.chat_many(items, **options)) as many:
        yield from many


def asynchronous(target, items, settings=None, **options):
    async def results():
        async with AsyncClient(target, **settings or {}) as llm:
            async for result in llm.chat_many(items, **options):
                yield result

    async def step(method, *arguments):
        return await method(*arguments)

    stream = results()
    try:
        while (result := run(step(anext, stream, None))) is not None:
            yield result
    finally:
        run(step(stream.aclose))


@pytest.fixture(params=[blocking, asynchronous])
def chat_many(request):
    return request.param


def echo_the_number(server):
    """Each reply is the number in its prompt. Those with a low last digit take the most steps."""

    def script(job):
        number = spelled(server.model, job.prompt.ids).partition("#")[2].partition("#")[0]
        return [*([[i] for i in server.ids(" " * (9 - int(number) % 10) + number)]), [server.eos]]

    server.engine.script_for = script


def test_results_come_in_order_and_a_bad_item_fails_alone(server, chat_many):
    echo_the_number(server)
    items = [[user(f"#{n}#")] for n in range(300)]
    items[3] = {"messages": items[3], "max_tokens": 1, "metadata": {"x-team": "a"}}
    items[5] = {"messages": items[5], "temperature": 9}
    items[7] = {"messages": items[7], "temprature": 1}
    items[9], items[11] = {"prompt": "Hi"}, None
    items[13] = {"messages": items[13], "metadata": "team a"}
    results = list(chat_many(server.target, iter(items), max_tokens=50, concurrency=64))
    bad = {n: result for n, result in enumerate(results) if not isinstance(result, ChatReply)}
    assert {n: (type(error), error.field) for n, error in bad.items()} == {
        5: (tokenwire.InvalidRequestError, "sampling.temperature"),
        7: (tokenwire.InvalidRequestError, ""),
        9: (tokenwire.InvalidRequestError, "messages"),
        11: (tokenwire.InvalidRequestError, "messages"),
        13: (tokenwire.InvalidRequestError, ""),
    }
    assert "temprature" in str(bad[7])
    assert results[3].finish_reason == "length"
    good = [n for n in range(300) if n not in (3, *bad)]
    assert [results[n].text.strip() for n in good] == list(map(str, good))
    assert_idle(server)


def test_an_endless_source_is_read_lazily_and_leaving_cancels_the_rest(server, chat_many):
    taken = itertools.count()
    items = ({"messages": HI, "max_tokens": 1 if n < 3 else 8000} for n in taken)
    results = chat_many(server.target, items, concurrency=8)
    assert [next(results).finish_reason for _ in range(3)] == ["length"] * 3
    assert next(taken) <= 3 + 8
    results.close()
    assert_idle(server)


def test_a_full_queue_makes_it_wait(start, chat_many):
    server = start(max_sequences=3)
    results = list(chat_many(server.target, [HI] * 60, {"max_retries": 0}, max_tokens=2))
    assert [result.usage.completion_tokens for result in results] == [2] * 60
    assert server.metric("tokenwire_calls_total", status="RESOURCE_EXHAUSTED") == 0


@pytest.mark.parametrize("option", [{"session_id": "a"}, {"metadata": {"x-team": "a"}}])
def test_items_that_travel_alone_wait_for_a_full_queue_too(start, chat_many, option):
    server = start(max_sequences=2)
    server.say("one two three four five six")
    results = list(chat_many(server.target, [HI] * 6, {"max_retries": 0}, **option))
    assert [result.text for result in results] == ["one two three four five six"] * 6


def test_an_error_that_is_kept_does_not_keep_its_request(server, chat_many):
    items = [{"messages": HI, "temperature": 9}, {"messages": HI, "temprature": 1}] * 10
    with no_more_of(PreparedCall, SharedCall):
        errors = list(chat_many(server.target, items))
    assert list(map(type, errors)) == [tokenwire.InvalidRequestError] * 20


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_refused_multiplexed_call_is_freed_without_a_collection(server, is_stream):
    async def ask():
        async with AsyncClient(server.target, multiplex=True) as llm:
            try:
                await (llm.chat_stream(HI, top_p=2).reply() if is_stream else llm.chat(HI, top_p=2))
            except tokenwire.InvalidRequestError as error:
                return error.field

    with no_more_of(PreparedCall, SharedCall):
        assert run(ask()) == "sampling.top_p"


def test_a_stream_that_was_left_is_not_whole_though_all_of_it_had_arrived(server):
    server.say("one two three four five six")

    async def ask():
        async with AsyncClient(server.target, multiplex=True) as llm:
            async for _ in (stream := llm.chat_stream(HI)):
                await asyncio.to_thread(server.wait_until_busy, 0)
                await llm.chat(HI, max_tokens=1)  # Its reply follows the stream's last chunk.
                stream.close()
            with pytest.raises(RuntimeError, match="left before its end"):
                await stream.reply()

    run(ask())


def test_a_call_waits_for_a_new_stream_if_the_only_one_retires_meanwhile(server, monkeypatch):
    may_open, serve = asyncio.Event(), _Stream.serve

    async def delayed(stream, context):
        await may_open.wait()
        await serve(stream, context)

    async def ask():
        async with AsyncClient(server.target, multiplex=True, max_retries=0) as llm:
            await llm.chat(HI, max_tokens=1)
            monkeypatch.setattr(_Stream, "serve", delayed)
            (pool,) = llm._connection().multiplexer._pools.values()
            while pool._is_searching:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            pool._next_search = 0
            first = asyncio.create_task(llm.chat(HI, max_tokens=1))
            await asyncio.sleep(0.01)
            pool._streams()[0].retire()
            asyncio.get_running_loop().call_later(0.3, may_open.set)
            return await asyncio.gather(first, llm.chat(HI, max_tokens=1))

    assert [reply.finish_reason for reply in run(ask())] == ["length"] * 2


def test_a_failure_of_the_source_follows_the_results_before_it(server, chat_many):
    def items():
        yield from (HI, HI)
        raise OSError("the disk went away")

    results = chat_many(server.target, items(), max_tokens=3)
    assert [next(results).finish_reason for _ in range(2)] == ["length"] * 2
    with pytest.raises(OSError, match="the disk went away"):
        next(results)


def test_a_wrong_key_or_address_is_each_items_error(start, chat_many):
    server = start(api_keys=["sesame"])
    refused = list(chat_many(server.target, [HI] * 3, {"api_key": "wrong"}))
    assert list(map(type, refused)) == [tokenwire.AuthenticationError] * 3
    lost = list(chat_many(f"127.0.0.1:{free_port()}", [HI] * 3, {"max_retries": 0}))
    assert list(map(type, lost)) == [tokenwire.UnavailableError] * 3
    with pytest.raises(TypeError, match="temprature"):
        next(chat_many(server.target, [HI], temprature=1))


def test_a_request_too_large_for_any_message_spares_the_others(server, chat_many):
    first, huge, last = chat_many(server.target, [HI, [user("a" * (33 << 20))], HI], max_tokens=1)
    assert (type(first), type(huge), type(last)) == (ChatReply, tokenwire.TooLargeError, ChatReply)


def test_a_program_ends_with_a_batch_half_read(server):
    script = (
        "import itertools, sys, tokenwire\n"
        "items = itertools.repeat([{'role': 'user', 'content': 'Hi'}])\n"
        "many = tokenwire.Client(sys.argv[1]).chat_many(items, max_tokens=2, concurrency=4)\n"
        "print(next(many).finish_reason)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, server.target], capture_output=True, text=True, timeout=30
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "length\n", "")


def test_an_async_source_that_waits_holds_up_no_result(server):
    async def ask():
        has_reply = asyncio.Event()

        async def items():
            yield HI
            await has_reply.wait()
            yield HI

        async with AsyncClient(server.target) as llm, asyncio.timeout(20):
            return [has_reply.set() async for _ in llm.chat_many(items(), max_tokens=1)]

    assert len(run(ask())) == 2


def test_multiplexed_calls_share_a_stream_and_are_cancelled_one_by_one(server, monkeypatch):
    streams, serve = set(), _Stream.serve

    def counted(stream, context):
        streams.add(stream)
        return serve(stream, context)

    monkeypatch.setattr(_Stream, "serve", counted)

    async def ask():
        async with AsyncClient(server.target, multiplex=True) as llm:
            calls = [asyncio.create_task(llm.chat(HI, max_tokens=8000)) for _ in range(50)]
            await asyncio.to_thread(server.wait_until_busy, 50)
            assert sorted(len(stream._open) for stream in streams)[-1] == 50
            for call in calls[1:]:
                call.cancel()
            await asyncio.to_thread(server.wait_until_busy, 1)
            assert (await llm.chat_stream(HI, max_tokens=3).reply()).usage.completion_tokens == 3
        with pytest.raises(tokenwire.AbortedError):
            await calls[0]

    run(ask())
    assert server.metric("tokenwire_calls_total", method="Chat", status="CANCELLED") >= 49
    assert_idle(server)


def test_a_multiplexed_call_has_its_own_timeout_and_request_id(server):
    server.engine.script = [HANG]

    async def ask():
        async with AsyncClient(server.target, multiplex=True) as llm:
            other = asyncio.create_task(llm.chat(HI))
            with pytest.raises(tokenwire.DeadlineExceededError):
                await llm.chat(HI, timeout=0.2)
            with pytest.raises(tokenwire.InvalidRequestError) as caught:
                await llm.chat(HI, top_p=2, metadata={"x-request-id": "mine"})
            assert caught.value.__cause__.trailing_metadata()["x-request-id"] == "mine"
            await asyncio.to_thread(wait_for, lambda: server.engine.active_jobs == 1, "one job")
            assert other.cancel()

    run(ask())


def test_closing_the_client_cancels_a_batch(server):
    server.engine.script = [HANG]

    async def ask():
        async with AsyncClient(server.target) as llm:
            first = asyncio.ensure_future(anext(llm.chat_many([HI, HI])))
            await asyncio.to_thread(server.wait_until_busy, 2)
        return await asyncio.wait_for(first, 20)

    assert isinstance(run(ask()), tokenwire.AbortedError)
    assert_idle(server)
