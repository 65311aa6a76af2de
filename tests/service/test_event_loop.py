"""What lets a busy event loop catch up, and still take new calls."""

import asyncio
import subprocess
import sys
from functools import partial

from tests.support.server import HI, run
from tokenwire_server.rpc import loop
from tokenwire_server.service.generation.scheduler import ChunkScheduler


def test_grpcs_wake_ups_are_drained():
    """Unless they are, each finished operation leaves a byte that costs the loop a pass."""
    program = """
import asyncio, socket, time, grpc
from tokenwire_server.rpc import loop

async def main():
    running, sockets = asyncio.get_running_loop(), []
    add_reader = running.add_reader
    running.add_reader = lambda fd, *rest: (sockets.append(fd), add_reader(fd, *rest))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with grpc.aio.insecure_channel("127.0.0.1:%d" % listener.getsockname()[1]) as channel:
            idle = channel.get_state()
            watches = [asyncio.create_task(channel.wait_for_state_change(idle)) for _ in range(100)]
            await asyncio.sleep(0)
            channel.get_state(try_to_connect=True)
            while waiting(sockets[0]) < 100:  # The loop is held, so that they pile up.
                time.sleep(0.01)
            await asyncio.gather(*watches)
            print(waiting(sockets[0]))

def waiting(wake_ups):
    try:
        return len(wake_ups.recv(4096, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except BlockingIOError:
        return 0

loop.run(main())
"""
    assert int(subprocess.check_output([sys.executable, "-c", program], timeout=60)) == 0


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
    options = {"return_token_ids": True}
    chunks = list(server.client.chat_stream(HI, **options))
    assert [len(chunk.token_ids) for chunk in chunks] == [256, 256, 256, 233]
    chunks = list(server.client.chat_stream(HI, **options, logprobs=True))
    assert [len(chunk.token_ids) for chunk in chunks] == [32] * 31 + [9]
    assert [token for chunk in chunks for token in chunk.token_ids] == ids
    assert [score.token_id for chunk in chunks for score in chunk.logprobs] == ids
