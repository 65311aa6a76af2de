"""Load from several processes, since one cannot read all the tokens that a GPU makes."""

import asyncio
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from threading import Barrier
from uuid import uuid4

from benchmarks import agent
from benchmarks.clients import Client
from benchmarks.texts import question
from harness.processes import Process

_PROCESSES = 8
_SESSION_ROUNDS = 50  # Each has a call and a result of 3 KB.


@dataclass(frozen=True)
class Load:
    streams: int
    requests_each: int
    tokens: int
    is_session: bool = False
    """Whether every request is a new question after the same long history."""


def measure(
    server: Process, make_client: Callable[[], Client], load: Load, runs: int
) -> list[dict[str, float]]:
    """The figures of each run. An earlier one, which is not counted, warms kernels and caches."""
    count, context = min(_PROCESSES, load.streams), multiprocessing.get_context("spawn")
    shares = [
        replace(load, streams=len(range(index, load.streams, count))) for index in range(count)
    ]
    figures = []
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count)
        for _ in range(runs + 1):
            cpu = _front_end_seconds(server)
            done = list(pool.map(_call, [make_client] * count, shares, [barrier] * count))
            cpu = _front_end_seconds(server) - cpu
            spans = [span for share in done for span in share]
            seconds = max(end for _, end in spans) - min(start for start, _ in spans)
            figures.append(
                {
                    "tokens_per_s": len(spans) * load.tokens / seconds,
                    "request_ms": statistics.median(end - start for start, end in spans) * 1e3,
                    "cpu_us_per_token": cpu / (len(spans) * load.tokens) * 1e6,
                }
            )
    return figures[1:]


def _front_end_seconds(server: Process) -> float:
    """The CPU time of all but the engine's processes, which vLLM marks in their titles."""
    return sum(
        sum(process.cpu_times()[:2])
        for process in server.tree()
        if not any(title in " ".join(process.cmdline()) for title in ("::EngineCore", "::Worker"))
    )


def _call(
    make_client: Callable[[], Client], load: Load, barrier: Barrier
) -> list[tuple[float, float]]:
    """Returns when each request began and ended."""
    history = agent.rounds("Task", 0, _SESSION_ROUNDS) if load.is_session else []
    tools = agent.TOOLS if load.is_session else []

    async def one_stream(client: Client, requests: list[bytes]) -> list[tuple[float, float]]:
        spans = []
        for request in requests:
            result = await client.stream(request)
            spans.append((result.started, time.monotonic()))
            if result.tokens != load.tokens:
                raise RuntimeError(f"a reply had {result.tokens} tokens, not {load.tokens}")
        return spans

    async def all_streams() -> list[tuple[float, float]]:
        client = make_client()
        requests = [
            [
                client.prepare(history + question(uuid4().int % 10**9), load.tokens, tools)
                for _ in range(load.requests_each)
            ]
            for _ in range(load.streams)
        ]
        barrier.wait(120)
        streams = await asyncio.gather(*(one_stream(client, each) for each in requests))
        await client.close()
        return [span for stream in streams for span in stream]

    return asyncio.run(all_streams())
