"""CPU for a streamed token with one worker and with two, and how evenly two share the load."""

import itertools
import json
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from benchmarks.clients import Client, Messages, Result, Tools
from benchmarks.frontends import Transports, front_end, measure
from benchmarks.loads import LOADS, PLAIN
from harness.processes import Process, Tokenwire
from tokenwire import AsyncClient
from tokenwire_server.rpc import loop

RUNS, STREAMS, CONNECTIONS = 3, (64, 128), 8


class PythonClient:
    """The client that users get, since spreading its calls is part of what is measured."""

    def __init__(self, target: str) -> None:
        self._llm = AsyncClient(target, connections=CONNECTIONS)

    def prepare(self, messages: Messages, max_tokens: int, tools: Tools = ()) -> bytes:
        return json.dumps({"messages": messages, "max_tokens": max_tokens}).encode()

    async def stream(self, request: bytes) -> Result:
        result = Result()
        async for chunk in self._llm.chat_stream(**json.loads(request), ignore_eos=True):
            result.add(chunk.text)
        result.tokens = chunk.usage.completion_tokens
        return result

    async def close(self) -> None:
        await self._llm.close()


def _run(server: Process, make_client: Callable[[], Client], streams: int) -> tuple[float, float]:
    """CPU µs per token, and the busiest process's share of that."""
    load = replace(LOADS["stream64"], requests=streams, concurrency=streams)
    before = {process: sum(process.cpu_times()[:2]) for process in server.tree()}
    figures = loop.run(measure(server, make_client, load))
    spent = [sum(process.cpu_times()[:2]) - seconds for process, seconds in before.items()]
    return figures["cpu_us_per_token"], max(spent) / sum(spent)


def main() -> None:
    runs: dict[tuple[int, str, int], list[tuple[float, float]]] = defaultdict(list)
    for _, workers in itertools.product(range(RUNS), (1, 2)):
        with front_end("tokenwire", PLAIN, "--workers", str(workers)) as (server, transports):
            assert isinstance(server, Tokenwire)
            clients: Transports = {
                "REST": transports["tokenwire REST"],
                "gRPC": partial(PythonClient, server.target),
            }
            for streams, name in itertools.product(STREAMS, clients):
                runs[streams, name, workers].append(_run(server, clients[name], streams))
    print("| Streams | One worker | Two workers | Ratio | The busier one's share |")
    print("|---|---|---|---|---|")
    for streams, name in itertools.product(STREAMS, ("REST", "gRPC")):
        one, two = (statistics.median(cost for cost, _ in runs[streams, name, n]) for n in (1, 2))
        shares = sorted(share for _, share in runs[streams, name, 2])
        cells = f"{one:.0f} | {two:.0f} | {two / one:.2f}× | {shares[0]:.0%}-{shares[-1]:.0%}"
        print(f"| {streams}, {name} | {cells} |")


if __name__ == "__main__":
    main()
