"""By default the client limits a stream's silence, not its length."""

import asyncio
import time
from functools import partial

import pytest

from tests.support.scripted import HANG
from tests.support.server import HI, run
from tokenwire import AsyncClient, Client, DeadlineExceededError

LIMIT = 1.0


@pytest.fixture(autouse=True)
def short_default(monkeypatch):
    monkeypatch.setattr("tokenwire._connection.AUTO_TIMEOUT", LIMIT)


def read_blocking(target, max_tokens, first_pause=0, **options):
    with Client(target, **options) as llm:
        for index, _ in enumerate(stream := llm.chat_stream(HI, max_tokens=max_tokens)):
            time.sleep(0 if index else first_pause)
        return stream.reply().usage.completion_tokens


def read_async(target, max_tokens, first_pause=0, **options):
    async def read():
        async with AsyncClient(target, **options) as llm:
            pause = first_pause
            async for _ in (stream := llm.chat_stream(HI, max_tokens=max_tokens)):
                await asyncio.sleep(pause)
                pause = 0
            return (await stream.reply()).usage.completion_tokens

    return run(read())


@pytest.fixture(params=[read_blocking, read_async, partial(read_async, multiplex=True)])
def read(request):
    return request.param


def test_a_healthy_stream_outlasts_the_default_but_not_a_timeout_that_was_given(server, read):
    server.engine.pace = LIMIT / 10
    assert read(server.target, 20) == 20
    with pytest.raises(DeadlineExceededError):
        read(server.target, 20, timeout=LIMIT)


def test_a_slow_reader_is_no_silence(server, read):
    server.engine.pace = LIMIT / 10
    assert read(server.target, 20, first_pause=1.5 * LIMIT) == 20


@pytest.mark.parametrize("script", [[HANG], [[5], HANG]], ids=["at once", "later"])
def test_a_silent_stream_ends_and_stops_its_generation(server, read, script):
    server.engine.script = script
    with pytest.raises(DeadlineExceededError, match="has sent nothing for 1 s"):
        read(server.target, 20)
    server.wait_until_busy(0)


def test_a_whole_reply_keeps_the_default_and_none_lifts_it(server):
    server.engine.pace = 1.5 * LIMIT
    with Client(server.target) as llm, pytest.raises(DeadlineExceededError):
        llm.chat(HI, max_tokens=1)
    assert read_blocking(server.target, 1, timeout=None) == 1
