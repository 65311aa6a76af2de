"""Tokens per second with a real model on a CPU. The argument is `vllm` or `torch`."""

import statistics
import sys
import time

import uvloop

from benchmarks import texts
from benchmarks.clients import RestClient, run_all
from harness.processes import SMOLLM2, VLLM_ON_CPU, Tokenwire, VllmServe

TOKENS, RUNS = 64, 3


async def _tokens_per_second(url: str, streams: int) -> float:
    client, rates = RestClient(url, SMOLLM2), []
    for run in range(RUNS + 1):  # The first run warms up.
        questions = (texts.question(1000 * run + number) for number in range(streams))
        requests = [client.prepare(question, TOKENS) for question in questions]
        started = time.monotonic()
        results = await run_all(client, requests, streams)
        if any(result.tokens != TOKENS for result in results):
            raise RuntimeError("a reply has the wrong number of tokens")
        rates.append(streams * TOKENS / (time.monotonic() - started))
    await client.close()
    print(f"  {streams} at once:", *(f"{rate:.1f}" for rate in rates[1:]), "tokens/s")
    return statistics.median(rates[1:])


def on_vllm() -> None:
    print("Tokenwire")
    command = ("serve", SMOLLM2, "--engine", "vllm", "--dtype", "float32", "--", "--enforce-eager")
    with Tokenwire(*command, env=VLLM_ON_CPU) as server:
        ours = uvloop.run(_tokens_per_second(server.url, 32))
    print("vllm serve")
    with VllmServe(SMOLLM2, "--dtype", "float32", "--enforce-eager", env=VLLM_ON_CPU) as peer:
        theirs = uvloop.run(_tokens_per_second(peer.url, 32))
    print(f"Tokenwire has {ours / theirs:.2f}× the rate of vllm serve")


def on_torch() -> None:
    with Tokenwire("serve", SMOLLM2, "--engine", "torch") as server:
        one, sixteen, _ = (uvloop.run(_tokens_per_second(server.url, n)) for n in (1, 16, 32))
    print(f"16 streams have {sixteen / one:.1f}× the rate of one")


if __name__ == "__main__":
    {"vllm": on_vllm, "torch": on_torch}[sys.argv[1]]()
