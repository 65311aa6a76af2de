"""What keeps a busy event loop able to take new calls."""

import asyncio
import time
from unittest.mock import patch

from tests.support.server import HI, run
from tokenwire_server.rpc import loop
from tokenwire_server.service.time_slices import TimeSlices


def test_grpcs_wake_ups_are_drained(server):
    """Fails if a grpcio release registers its reader in some other way."""
    with patch("tokenwire_server.rpc.loop.suppress", wraps=loop.suppress) as drained:
        server.client.chat(HI, max_tokens=1)
    assert drained.called


def test_streams_wait_their_turn_only_once_a_pass_has_grown_long():
    slices, now, order = TimeSlices(), time.monotonic(), []

    async def stream(number):
        if turn := slices.take(now + number):
            await turn
        order.append(number)

    async def other_work():
        for _ in range(3):
            await asyncio.sleep(0)
        order.append("other")

    async def main():
        await asyncio.gather(*map(stream, range(20)), other_work())
        await asyncio.sleep(0)
        return slices.take(now + 100)

    assert run(main()) is None
    assert order.index("other") < 10
    assert [item for item in order if item != "other"] == list(range(20))
