"""`session_id`, on the newest grpcio and on the oldest."""

import pytest

from harness.processes import wait_for
from tests.support.server import HI, run
from tokenwire import AsyncClient, Client
from tokenwire_server.service import State


@pytest.mark.parametrize("is_async", [False, True])
def test_a_session_stays_on_one_replica_and_moves_when_that_turns_unready(start, is_async):
    servers = [start() for _ in range(3)]
    target = "ipv4:" + ",".join(server.target for server in servers)
    llm = AsyncClient(target, multiplex=True) if is_async else Client(target)
    finish = run if is_async else lambda result: result

    def replica_of(session):
        for server in servers:
            server.engine.jobs.clear()
        finish(llm.chat(HI, max_tokens=1, session_id=session))
        return next(index for index, server in enumerate(servers) if server.engine.jobs)

    homes = {session: replica_of(session) for session in map(str, range(40))}
    assert set(homes.values()) == {0, 1, 2}
    assert {session: replica_of(session) for session in homes} == homes

    async def leave():
        servers[0].service.lifecycle.enter(State.LEAVING)

    run(leave())
    wait_for(lambda: 0 not in map(replica_of, homes), "the sessions to move", 10)
    assert all(replica_of(session) == home for session, home in homes.items() if home)
    finish(llm.close())
