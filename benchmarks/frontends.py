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
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

from benchmarks.clients import (
    ChatManyClient,
    Client,
    GrpcClient,
    MessagesClient,
    MultiplexedClient,
    ResponsesClient,
    RestClient,
    Result,
    run_all,
)
from benchmarks.loads import LOADS, SETUPS, Load, Setup
from benchmarks.rust_grpc import RustGrpcClient
from harness import processes
from harness.processes import (
    BIN,
    VLLM_WITHOUT_GPU,
    Process,
    Tokenwire,
    VllmServe,
)
from tokenwire_server.rpc import loop

Figures = dict[str, float]
Transports = dict[str, Callable[[], Client]]
RUST_GRPC, BARE_REST, BARE_GRPC = "vllm-rs gRPC", "bare uvicorn", "bare grpc.aio"
RESPONSES, MESSAGES = "tokenwire Responses", "tokenwire Messages"
SHARED, UNSHARED, MANY = "tokenwire multiplexed", "tokenwire Python client", "tokenwire chat_many"
# The loads of the transports that do not run them all. The first three render no chat, and the
# next two are only compared with Chat Completions.
_ONLY_ON = {
    **dict.fromkeys((RUST_GRPC, BARE_REST, BARE_GRPC), ("stream64",)),
    **dict.fromkeys((RESPONSES, MESSAGES), ("stream64", "tools")),
    UNSHARED: ("stream64", "short"),
    MANY: ("short",),
}
PARSERS = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")


@contextmanager
def front_end(name: str, setup: Setup, *options: str) -> Iterator[tuple[Process, Transports]]:
    """Yields the process, and a client maker for each of its transports."""
    port = processes.free_port()
    target, model = f"127.0.0.1:{port}", setup.model
    if name == "bare":
        http_port = processes.free_port()
        with Process(sys.executable, "-m", "benchmarks.bare", port, http_port) as process:
            process.wait_until(lambda: "Uvicorn running" in process.output, "start-up")
            rest = partial(RestClient, f"http://127.0.0.1:{http_port}", model)
            yield process, {BARE_REST: rest, BARE_GRPC: partial(GrpcClient, target)}
        return
    with setup.core() as (_, flags):
        if name == "tokenwire":
            command = ("serve", model, "--engine", "vllm", *options, "--", *flags)
            with Tokenwire(*command, env=VLLM_WITHOUT_GPU) as ours:
                yield ours, _transports(ours, model)
            return
        program, others = BIN / "vllm", Transports()
        flags += PARSERS * setup.is_agent_load
        if name == "vllm-rs":
            program = Path(str(distribution("vllm").locate_file("vllm/vllm-rs")))
            flags += ["--grpc-port", str(port)]
            others[RUST_GRPC] = partial(RustGrpcClient, target, model)
        elif setup.is_agent_load:
            flags.append("--enable-auto-tool-choice")
        with VllmServe(model, *flags, env=VLLM_WITHOUT_GPU, program=program) as peer:
            yield peer, {name: partial(RestClient, peer.url, model), **others}


def _transports(ours: Tokenwire, model: str) -> Transports:
    return {
        "tokenwire REST": partial(RestClient, ours.url, model),
        "tokenwire gRPC": partial(GrpcClient, ours.target),
        SHARED: partial(MultiplexedClient, ours.target),
        UNSHARED: partial(MultiplexedClient, ours.target, multiplex=False),
        MANY: partial(ChatManyClient, ours.target),
        RESPONSES: partial(ResponsesClient, ours.url, model),
        MESSAGES: partial(MessagesClient, ours.url, model),
    }


async def measure(process: Process, make_client: Callable[[], Client], load: Load) -> Figures:
    client, length = make_client(), load.tokens or len(load.setup.reply_ids)

    def requests(count: int, tokens: int) -> list[object]:
        return [client.prepare(next(load.chats), tokens, load.setup.tools) for _ in range(count)]

    await run_all(client, requests(load.concurrency, min(length, 5)), load.concurrency)
    batch = requests(load.requests, length)
    cpu, started, client_cpu = process.cpu_seconds(), time.monotonic(), time.process_time()
    results = await asyncio.wait_for(run_all(client, batch, load.concurrency), 300)
    client_cpu = time.process_time() - client_cpu
    seconds, cpu = time.monotonic() - started, process.cpu_seconds() - cpu
    await client.close()
    expected = load.setup.expected_text(length)
    for result in results:
        if result.tokens != length or not load.setup.is_same("".join(result.texts), expected):
            raise RuntimeError(
                f"a wrong reply of {result.tokens} tokens: {''.join(result.texts)!r}"
            )
    tokens = sum(result.tokens for result in results)
    return {
        "cpu_us_per_token": cpu / tokens * 1e6,
        "client_cpu_us_per_token": client_cpu / tokens * 1e6,
        "tokens_per_s": tokens / seconds,
        **latencies(results),
        "memory_mb": process.memory_mb(),
    }


def latencies(results: list[Result]) -> Figures:
    firsts = [result.arrivals[0] - result.started for result in results if result.arrivals]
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
    parser.add_argument("--transports", nargs="+", help="Only those with one of these words.")
    parser.add_argument("--output", type=Path, default=Path("build/frontends.json"))
    args = parser.parse_args()
    runs: dict[str, dict[str, list[Figures]]] = {load: {} for load in args.loads}
    # Each run starts every server anew, so that a machine whose speed drifts is fair to all.
    for _, setup, server in itertools.product(range(args.runs), SETUPS, args.servers):
        loads = [name for name in args.loads if LOADS[name].setup is setup]
        if not loads or (server == "bare" and "stream64" not in loads):
            continue
        with front_end(server, setup) as (process, transports):
            for load, name in itertools.product(loads, transports):
                is_wanted = any(word in name for word in args.transports or [name])
                if is_wanted and load in _ONLY_ON.get(name, LOADS):
                    figures = loop.run(measure(process, transports[name], LOADS[load]))
                    runs[load].setdefault(name, []).append(figures)
                    rounded = {key: round(value) for key, value in figures.items()}
                    print(load, name, rounded, file=sys.stderr)
    args.output.parent.mkdir(exist_ok=True)
    args.output.write_text(json.dumps(runs, indent=1))


if __name__ == "__main__":
    main()
