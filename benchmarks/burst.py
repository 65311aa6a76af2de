"""Very many calls at once, with the default flags: what becomes of each, and of health meanwhile.

The chats run on the paced core. The rollouts use the tests' scripted engine, which has logprobs.
"""

import argparse
import asyncio
import json
import multiprocessing
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

import grpc
import httpx
import uvloop
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness.processes import ROOT, SMOLLM2, Endpoint, Tokenwire, on_paced_core
from tokenwire import AsyncClient, TokenwireError

Outcomes = Counter[str]
Burst = Callable[..., Coroutine[Any, Any, Outcomes]]
_HI = [{"role": "user", "content": "Hi"}]
_SECONDS = 1800
_MOST_CONNECTIONS = 25_000  # Linux has about 28,000 ports for those to one address.


async def over_grpc(server: Endpoint, count: int, **options: Any) -> Outcomes:
    """Each call ends in "OK", or in its error's name. None is tried again."""

    async def chat() -> str:
        try:
            reply = await llm.chat(_HI, ignore_eos=True, **options)
        except TokenwireError as error:
            return type(error).__name__
        return "OK" if reply.usage.completion_tokens == options["max_tokens"] else "cut short"

    async with AsyncClient(server.target, max_retries=0, timeout=_SECONDS) as llm:
        return Counter(await asyncio.gather(*(chat() for _ in range(count))))


async def over_rest(server: Endpoint, count: int, **options: Any) -> Outcomes:
    """On bare sockets, since an HTTP library would take longer for a call than the server."""
    body = json.dumps({"messages": _HI, "ignore_eos": True, **options}).encode()
    head = b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nconnection: close\r\n"
    request = b"%bcontent-length: %d\r\n\r\n%b" % (head, len(body), body)
    address = urlsplit(server.url)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sockets = asyncio.Semaphore(min(most_files - 500, _MOST_CONNECTIONS))

    async def chat() -> str:
        try:
            async with sockets, asyncio.timeout(_SECONDS):
                reader, writer = await asyncio.open_connection(address.hostname, address.port)
                writer.write(request)
                response = await reader.read()
                writer.close()
        except OSError as error:
            return type(error).__name__
        if not response.startswith(b"HTTP/1.1 200"):
            return response[9:12].decode() or "no answer"
        is_whole = b'"completion_tokens":%d,' % options["max_tokens"] in response
        return "OK" if is_whole else "cut short"

    return Counter(await asyncio.gather(*(chat() for _ in range(count))))


def _probe(target: str, url: str, pipe: Connection) -> None:
    """Like a kubelet, it opens a new connection each time. It sends back each port's slowest."""

    def over_grpc() -> None:
        with grpc.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            stub: Any = HealthStub(channel)
            stub.Check(HealthCheckRequest(service="liveness"), timeout=_SECONDS)

    def slowest(check: Callable[[], object]) -> float:
        seconds = 0.0
        while not pipe.poll(0.1):
            started = time.monotonic()
            check()
            seconds = max(seconds, time.monotonic() - started)
        return seconds

    with httpx.Client(headers={"connection": "close"}, timeout=_SECONDS) as http:
        checks = over_grpc, lambda: http.get(f"{url}/health").raise_for_status()
        pipe.send(None)
        with ThreadPoolExecutor(2) as pool:
            pipe.send(list(pool.map(slowest, checks)))


@contextmanager
def watching_health(server: Endpoint) -> Iterator[list[float]]:
    """After the block, the list has the seconds of the slowest probe over gRPC, and over REST."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    prober = context.Process(target=_probe, args=(server.target, server.url, theirs), daemon=True)
    prober.start()
    theirs.close()
    ours.recv()
    slowest: list[float] = []
    yield slowest
    ours.send(None)
    slowest += ours.recv()
    prober.join()


def _measure(name: str, server: Tokenwire, burst: Burst, count: int, **options: Any) -> None:
    uvloop.run(burst(server, 1, max_tokens=1))
    counter = "tokenwire_calls_total" if burst is over_grpc else "tokenwire_http_requests_total"
    labels = {"method": "Chat"} if burst is over_grpc else {"route": "/v1/chat/completions"}
    idle, counted = server.memory_mb(), server.metric(counter, **labels)
    with watching_health(server) as slowest:
        started = time.monotonic()
        outcomes = uvloop.run(burst(server, count, **options))
        seconds = time.monotonic() - started
    cells = (
        f"{count:,} {name} over {'gRPC' if burst is over_grpc else 'REST'}",
        ", ".join(f"{number:,} {outcome}" for outcome, number in outcomes.most_common()),
        f"{server.metric(counter, **labels) - counted:,.0f}",
        f"{seconds:.0f}",
        f"{server.peak_memory_mb() - idle:,.0f}",
        *(f"{probe:.2f}" for probe in slowest),
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chats", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--rollouts", type=int, nargs="*", default=[1024])
    parser.add_argument("--over", nargs="+", choices=["grpc", "rest"], default=["grpc", "rest"])
    parser.add_argument("flags", nargs="*", help="For the server, after --.")
    args = parser.parse_args()
    bursts: list[Burst] = [{"grpc": over_grpc, "rest": over_rest}[name] for name in args.over]
    print("| At once | Outcome | Counted | Seconds | MB over idle | Health, gRPC | Health, REST |")
    print("|---|---|---|---|---|---|---|")
    for count in args.chats:
        for burst in bursts:
            with on_paced_core(*args.flags) as (server, _):
                _measure("chats", server, burst, count, max_tokens=50)
    scripted = sys.executable, "-m", "tests.support.scripted"
    for count in args.rollouts:
        for burst in bursts:
            command = "serve", SMOLLM2, "--engine", "none", *args.flags
            env = {"PYTHONPATH": str(ROOT), "SCRIPTED_PACE": "0.16", "SCRIPTED_STEP": "8"}
            with Tokenwire(*command, env=env, program=scripted) as server:
                _measure("rollouts", server, burst, count, max_tokens=8000, logprobs=True)


if __name__ == "__main__":
    main()
