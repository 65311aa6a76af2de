"""What lets a busy event loop catch up, and still take new calls."""

import asyncio
from functools import partial
from unittest.mock import patch

from tests.support.server import HI, run
from tokenwire_server.rpc import loop
from tokenwire_server.service.chunk_scheduler import ChunkScheduler


def test_grpcs_wake_ups_are_drained(server):
    """Fails if a grpcio release registers its reader in some other way."""
    with patch("tokenwire_server.rpc.loop.suppress", wraps=loop.suppress) as drained:
        server.client.chat(HI, max_tokens=1)
    assert drained.called


def test_start_up_warns_only_if_grpcs_reader_was_not_found(server, caplog):
    async def check():
        loop.check_grpc_patch()

    run(check())
    assert caplog.text == ""
    loop.run(check())  # A new loop, which gRPC has never seen.
    assert "will be slow" in caplog.text


def test_streams_are_served_in_order_and_a_crowd_leaves_room_for_other_work():
    scheduler, order = ChunkScheduler(), []

    async def main():
        for number in range(1000):
            scheduler.enqueue(partial(order.append, number))
        for _ in range(3):
            await asyncio.sleep(0)
        order.append("other")
        all_served = asyncio.Event()
        scheduler.enqueue(all_served.set)
        await all_served.wait()

    run(main())
    assert 0 < order.index("other") < 500
    assert [item for item in order if item != "other"] == list(range(1000))


def test_a_stream_that_is_behind_gets_its_waiting_tokens_in_few_bounded_chunks(server):
    ids = server.say([70 + number % 20 for number in range(1000)])
    server.engine.script = [tuple(server.engine.script)]
    options = {"return_token_ids": True, "logprobs": True}
    chunks = list(server.client.chat_stream(HI, **options))
    assert [len(chunk.token_ids) for chunk in chunks] == [256, 256, 256, 233]
    assert [token for chunk in chunks for token in chunk.token_ids] == ids
    assert [score.token_id for chunk in chunks for score in chunk.logprobs] == ids
