"""Front-end CPU of Tokenwire, `vllm serve` and `vllm-rs serve`, one after another on a paced core.

Run it in the environment that has the official vLLM wheel: `make bench`.
"""

import argparse
import asyncio
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks import texts
from benchmarks.clients import Client, GrpcClient, Messages, RestClient, Result, run_all
from benchmarks.rust_grpc import RustGrpcClient
from harness import processes
from harness.paced_core import REPLY
from harness.processes import BIN, SMOLLM2, VLLM_WITHOUT_GPU, Endpoint, Process
from tokenwire_server.rpc import loop

Figures = dict[str, float]
_numbers = itertools.count(1)
# None of these renders a chat, so only the cost of a token can be compared.
_ONLY_STREAM64 = ("vllm-rs gRPC", "bare uvicorn", "bare grpc.aio")
RUST_GRPC, BARE_REST, BARE_GRPC = _ONLY_STREAM64


@dataclass(frozen=True)
class Load:
    requests: int
    concurrency: int
    tokens: int
    messages: Callable[[int], Messages]


_SEEN = texts.history(0)
LOADS = {
    "stream64": Load(64, 64, 400, texts.question),
    "stream512": Load(512, 512, 400, texts.question),
    "short": Load(2000, 64, 1, texts.question),
    "agent": Load(300, 16, 1, lambda number: _SEEN + texts.question(number)),
    "unseen": Load(200, 16, 1, lambda number: texts.history(number) + texts.question(number)),
}


@contextmanager
def front_end(name: str) -> Iterator[tuple[Process, dict[str, Callable[[], Client]]]]:
    """Yields the process, and a client maker for each of its transports."""
    if name == "tokenwire":
        with processes.on_paced_core() as (ours, _):
            rest, grpc = partial(RestClient, ours.url, SMOLLM2), partial(GrpcClient, ours.target)
            yield ours, {"tokenwire REST": rest, "tokenwire gRPC": grpc}
        return
    port = processes.free_port()
    target = f"127.0.0.1:{port}"
    if name == "bare":
        http_port = processes.free_port()
        with Process(sys.executable, "-m", "benchmarks.bare", port, http_port) as process:
            process.wait_until(lambda: "Uvicorn running" in process.output, "start-up")
            rest = partial(RestClient, f"http://127.0.0.1:{http_port}", SMOLLM2)
            yield process, {BARE_REST: rest, BARE_GRPC: partial(GrpcClient, target)}
        return
    with processes.running_paced_core() as (_, flags):
        program, others = BIN / "vllm", dict[str, Callable[[], Client]]()
        if name == "vllm-rs":
            program = Path(str(distribution("vllm").locate_file("vllm/vllm-rs")))
            flags += ["--grpc-port", str(port)]
            others[RUST_GRPC] = partial(RustGrpcClient, target, SMOLLM2)
        with peer(program, *flags, env=VLLM_WITHOUT_GPU) as (process, url):
            yield process, {name: partial(RestClient, url, SMOLLM2), **others}


@contextmanager
def peer(
    program: Path, *flags: str, env: dict[str, str], model: str = SMOLLM2
) -> Iterator[tuple[Process, str]]:
    endpoint, port = Endpoint(), processes.free_port()
    endpoint.url = f"http://127.0.0.1:{port}"
    with Process(
        program, "serve", model, "--host", "127.0.0.1", "--port", port, *flags, env=env
    ) as process:
        process.wait_until(lambda: endpoint.status() == 200, "start-up")
        yield process, endpoint.url


def expected_text(count: int) -> str:
    tokenizer = Tokenizer.from_file(hf_hub_download(SMOLLM2, "tokenizer.json"))
    ids = itertools.islice(itertools.cycle(tokenizer.encode(REPLY).ids), count)
    return str(tokenizer.decode(list(ids))).rstrip("\ufffd")


async def measure(process: Process, make_client: Callable[[], Client], load: Load) -> Figures:
    client, expected = make_client(), expected_text(load.tokens)

    def requests(count: int, tokens: int) -> list[bytes]:
        return [client.prepare(load.messages(next(_numbers)), tokens) for _ in range(count)]

    await run_all(client, requests(load.concurrency, min(load.tokens, 5)), load.concurrency)
    batch = requests(load.requests, load.tokens)
    cpu, started = process.cpu_seconds(), time.monotonic()
    results = await asyncio.wait_for(run_all(client, batch, load.concurrency), 300)
    seconds, cpu = time.monotonic() - started, process.cpu_seconds() - cpu
    await client.close()
    for result in results:
        if result.tokens != load.tokens or "".join(result.texts) != expected:
            raise RuntimeError(
                f"a wrong reply of {result.tokens} tokens: {''.join(result.texts)!r}"
            )
    tokens = sum(result.tokens for result in results)
    return {
        "cpu_us_per_token": cpu / tokens * 1e6,
        "tokens_per_s": tokens / seconds,
        **latencies(results),
        "memory_mb": process.memory_mb(),
    }


def latencies(results: list[Result]) -> Figures:
    firsts = [result.arrivals[0] - result.started for result in results]
    gaps = [b - a for result in results for a, b in itertools.pairwise(result.arrivals)]
    figures: Figures = {}
    for name, values in (("first_token", firsts), ("gap", gaps)):
        if values:
            percentiles = statistics.quantiles(values, n=100)
            figures |= {
                f"{name}_p50_ms": percentiles[49] * 1e3,
                f"{name}_p99_ms": percentiles[98] * 1e3,
            }
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--servers", nargs="+", default=["tokenwire", "vllm", "vllm-rs", "bare"])
    parser.add_argument("--loads", nargs="+", default=list(LOADS), choices=LOADS)
    parser.add_argument("--output", type=Path, default=Path("build/frontends.json"))
    args = parser.parse_args()
    runs: dict[str, dict[str, list[Figures]]] = {load: {} for load in args.loads}
    # Each run starts every server anew, so that a machine whose speed drifts is fair to all.
    for _, server in itertools.product(range(args.runs), args.servers):
        with front_end(server) as (process, transports):
            for load, name in itertools.product(args.loads, transports):
                if name in _ONLY_STREAM64 and load != "stream64":
                    continue
                figures = loop.run(measure(process, transports[name], LOADS[load]))
                runs[load].setdefault(name, []).append(figures)
                print(
                    load,
                    name,
                    {key: round(value) for key, value in figures.items()},
                    file=sys.stderr,
                )
    args.output.parent.mkdir(exist_ok=True)
    args.output.write_text(json.dumps(runs, indent=1))


if __name__ == "__main__":
    main()
