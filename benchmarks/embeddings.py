"""Embeds 1,000 passages on real vLLM, behind Tokenwire and behind `vllm serve`."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
from openai import OpenAI

from benchmarks import texts
from harness.processes import MINILM, VLLM_ON_CPU, Process, Tokenwire, VllmServe
from tokenwire import Client

STARTS, RUNS, PEER = 2, 2, "vllm serve"
Embed = Callable[[list[str]], list[list[float]]]


def _over_rest(sdk: OpenAI, passages: list[str]) -> list[list[float]]:
    return [item.embedding for item in sdk.embeddings.create(model=MINILM, input=passages).data]


@contextmanager
def _server(name: str) -> Iterator[tuple[Process, dict[str, Embed]]]:
    def rest(url: str) -> Embed:
        return partial(_over_rest, OpenAI(base_url=f"{url}/v1", api_key="unused"))

    flags = ("--dtype", "float32", "--enforce-eager")
    if name == PEER:
        with VllmServe(MINILM, *flags, env=VLLM_ON_CPU) as process:
            yield process, {PEER: rest(process.url)}
        return
    with Tokenwire("serve", MINILM, *flags, env=VLLM_ON_CPU) as ours, Client(ours.target) as llm:
        yield ours, {"tokenwire REST": rest(ours.url), "tokenwire gRPC": llm.embed}


def main() -> None:
    prose = " ".join(message["content"] for n in range(20) for message in texts.history(n))
    passages = [prose[start : start + 150] for start in range(0, 150_000, 150)]
    figures: dict[str, list[tuple[float, float]]] = defaultdict(list)
    first = None
    for _, server in itertools.product(range(STARTS), (PEER, "tokenwire")):
        with _server(server) as (process, transports):
            front_end = psutil.Process(process.popen.pid)  # Without the engine, which is its child.
            for embed in transports.values():
                embed(passages[:100])
            for _, name in itertools.product(range(RUNS), transports):
                cpu, started = sum(front_end.cpu_times()[:2]), time.monotonic()
                vectors = np.array(transports[name](passages))
                rate = len(passages) / (time.monotonic() - started)
                figures[name].append((rate, sum(front_end.cpu_times()[:2]) - cpu))
                first = vectors if first is None else first
                if abs(vectors - first).max() > 1e-4:
                    raise RuntimeError(f"{name} gave other vectors than {PEER}")
    peer_rate, peer_cpu = map(statistics.median, zip(*figures[PEER], strict=True))
    for name, runs in figures.items():
        rates, costs = zip(*runs, strict=True)
        rate, cpu = statistics.median(rates), statistics.median(costs)
        print(
            f"{name}: {rate:.0f} ({min(rates):.0f}-{max(rates):.0f}) passages/s, "
            f"{rate / peer_rate:.2f}×; {cpu:.2f} ({min(costs):.2f}-{max(costs):.2f}) s of "
            f"front-end CPU, {cpu / peer_cpu:.2f}×"
        )


if __name__ == "__main__":
    main()
