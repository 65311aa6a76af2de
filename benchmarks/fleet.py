"""Replicas on paced cores: how often a session's turn finds its history, and a scrape's cost.

A turn is warm if the replica that gets it had the session's turn before. Each replica answers under
a name of its own, which is how the benchmark tells.
"""

import asyncio
import itertools
import time
from contextlib import ExitStack

import httpx

from benchmarks import texts
from harness.processes import (
    SMOLLM2,
    VLLM_WITHOUT_GPU,
    Process,
    VllmServe,
    on_paced_core,
    running_paced_core,
)
from tokenwire import AsyncClient, History
from tokenwire_server.rpc import loop

_REPLICAS, _SESSIONS, _TURNS = 3, 96, 20
_SCRAPES, _SCRAPE_SECONDS = 200, 0.05


async def _sessions(target: str, uses_ids: bool) -> str:
    async def session(number: int) -> list[str]:
        history: History = []
        replicas, session_id = [], f"session-{number}" if uses_ids else None
        for turn in range(_TURNS):
            history.append({"role": "user", "content": texts.question(turn)[0]["content"]})
            reply = await llm.chat(
                history, max_tokens=2 + (number + turn) % 9, session_id=session_id
            )
            history.append(reply)
            replicas.append(reply.response.model)
        return replicas

    async with AsyncClient(target) as llm:
        routes = await asyncio.gather(*map(session, range(_SESSIONS)))
    moves = [before == after for route in routes for before, after in itertools.pairwise(route)]
    turns = [name for route in routes for name in route]
    busiest = max(map(turns.count, set(turns))) / len(turns)
    return f"{sum(moves) / len(moves):.0%} | {busiest:.0%}"


def _scrape_cost(server: Process, url: str) -> float:
    """Milliseconds of CPU for each, while one slow stream keeps the server busy."""
    body = {"model": SMOLLM2, "prompt": "Hi", "max_tokens": 1000, "stream": True}
    with httpx.Client(base_url=url) as http, http.stream("POST", "/v1/completions", json=body):
        costs = []
        # A router scrapes for as long as it runs, so its first second is not counted.
        for scrapes, count in ((False, _SCRAPES), (True, 20), (True, _SCRAPES)):
            before = server.cpu_seconds()
            for _ in range(count):
                if scrapes:
                    http.get("/metrics").raise_for_status()
                time.sleep(_SCRAPE_SECONDS)
            costs.append(server.cpu_seconds() - before)
    return (costs[-1] - costs[0]) / _SCRAPES * 1000


def main() -> None:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(on_paced_core("--served-model-name", index))[0]
            for index in range(_REPLICAS)
        ]
        target = "ipv4:" + ",".join(server.target for server in servers)
        print("| Calls | Warm turns | The busiest replica's share |\n|---|---|---|")
        for name, uses_ids in (("Round robin", False), ("`session_id`", True)):
            print(f"| {name} | {loop.run(_sessions(target, uses_ids))} |", flush=True)
    with on_paced_core(step_ms=500) as (ours, _):
        cost = _scrape_cost(ours, ours.url)
    with (
        running_paced_core(step_ms=500) as (_, flags),
        VllmServe(SMOLLM2, *flags, env=VLLM_WITHOUT_GPU) as peer,
    ):
        peers = _scrape_cost(peer, peer.url)
    print(f"A scrape takes {cost:.2f} ms, which is {cost / peers:.2f}× `vllm serve`'s {peers:.1f}.")


if __name__ == "__main__":
    main()
