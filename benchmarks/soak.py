"""20,000 mixed calls, a burst and a drain. Every reply is checked, and memory must stay flat."""

import argparse
import asyncio
import itertools
import json
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import uvloop
from safetensors.numpy import save_file

from benchmarks.burst import over_grpc, over_rest
from benchmarks.soak_calls import SoakCall
from harness.processes import SMOLVLM, Process, Tokenwire, free_port, on_paced_core, wait_for
from tokenwire import AsyncAdmin, AsyncClient, UnavailableError

CALLS, ROUNDS, CALLERS, ABANDONED_CALLS = 20_000, 10, 32, 300
BURST, OPEN_AT_DRAIN = 2500, 1000  # Over each transport.
# The caches are meant to grow until they are full, so they are made small enough to fill at once.
CACHE_MIB, MAX_GROWTH_MB = 4, 15
MIX = {
    "grpc_stream": 20, "grpc_chat": 10, "rest_stream": 10, "rest_chat": 5, "complete": 5,
    "responses": 5, "messages": 5, "adapter": 5, "image": 2, "round_trip": 8, "mask": 5,
    "grpc_cancel": 5, "rest_cancel": 5, "grpc_invalid": 4, "rest_invalid": 4, "embed": 2,
}  # fmt: skip
GAUGES = (
    *("active_calls", "sequences", "queued_sequences", "engine_jobs", "paused"),
    *("memory_reserved_bytes", "memory_waiting_calls"),
)


def _write_adapter(folder: Path) -> None:
    module = "base_model.model.model.text_model.layers.0.self_attn.q_proj"
    shapes = {"A": (8, 576), "B": (576, 8)}
    tensors = {
        f"{module}.lora_{side}.weight": np.zeros(shape, "f4") for side, shape in shapes.items()
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


async def _soak(server: Tokenwire, adapter: str) -> tuple[Counter[str], list[float]]:
    kinds = random.Random(0).choices(list(MIX), list(MIX.values()), k=CALLS)
    wrong: Counter[str] = Counter()
    memory = []
    async with (
        AsyncClient(server.target, max_retries=0, timeout=120, connections=8) as llm,
        AsyncAdmin(server.target, api_key="root") as admin,
        httpx.AsyncClient(base_url=server.url, timeout=120) as http,
    ):

        async def make(kind: str, number: int) -> None:
            if not await getattr(SoakCall(llm, http, number), kind)():
                wrong[kind] += 1

        async def work(numbers: range) -> None:
            for number in numbers:
                await make(kinds[number], number)

        async def disturb() -> None:
            await admin.load_adapter("tuned", adapter)
            await admin.pause()
            await admin.resume()
            await asyncio.gather(*(make("abandoned", number) for number in range(ABANDONED_CALLS)))
            await make("grpc_stalled", 0)
            await make("rest_stalled", 0)

        for start in range(0, CALLS, CALLS // ROUNDS):
            numbers = range(start, start + CALLS // ROUNDS)
            callers = (work(numbers[caller::CALLERS]) for caller in range(CALLERS))
            await asyncio.gather(disturb(), *callers)
            memory.append(server.memory_mb())
            print(f"{numbers.stop} calls: {memory[-1]:.0f} MB, {wrong.total()} wrong", flush=True)
    return wrong, memory


async def _burst(server: Tokenwire, count: int) -> Counter[str]:
    sends = (send(server, count, max_tokens=50) for send in (over_grpc, over_rest))
    return sum(await asyncio.gather(*sends), Counter())


async def _drain(server: Tokenwire) -> Counter[str]:
    """Stops the server while it has twice the calls that its engine takes, and more keep coming."""
    late: Counter[str] = Counter()

    async def keep_calling(llm: AsyncClient, http: httpx.AsyncClient) -> None:
        """A call is served whole, or is told to go elsewhere before it has any output."""
        with suppress(UnavailableError):
            for number in itertools.count():
                late["OK" if await SoakCall(llm, http, number).grpc_chat() else "wrong"] += 1

    def has_all() -> bool:
        return server.metric("tokenwire_sequences") >= 2 * OPEN_AT_DRAIN + CALLERS

    async with (
        AsyncClient(server.target, max_retries=0, connections=8) as llm,
        AsyncAdmin(server.target, api_key="root") as admin,
        httpx.AsyncClient() as http,
    ):
        await admin.pause()
        burst = asyncio.create_task(_burst(server, OPEN_AT_DRAIN))
        callers = asyncio.gather(*(keep_calling(llm, http) for _ in range(CALLERS)))
        await asyncio.to_thread(wait_for, has_all, "the calls to queue")
        await admin.resume()
        server.popen.terminate()
        await callers
        outcomes = await burst + late
    outcomes["lost"] = max(2 * OPEN_AT_DRAIN + CALLERS - outcomes["OK"], 0)
    return +outcomes


@contextmanager
def _response_store(workers: int) -> Iterator[str]:
    if workers == 1:
        yield "memory"
        return
    port = free_port()
    with Process("redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "") as redis:
        redis.wait_until(lambda: "Ready to accept" in redis.output, "Redis")
        yield f"redis://127.0.0.1:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1, help="More than one needs redis-server.")
    workers = parser.parse_args().workers
    with tempfile.TemporaryDirectory() as adapter, _response_store(workers) as store:
        _write_adapter(Path(adapter))
        options = (
            *("--prompt-cache-mib", CACHE_MIB, "--client-timeout", 5, "--admin-key", "root"),
            *("--lora", f"tuned={adapter}", "--workers", workers, "--response-store", store),
        )
        with on_paced_core(*options, step_ms=2, model=SMOLVLM) as (server, _):
            wrong, memory = uvloop.run(_soak(server, adapter))
            burst = uvloop.run(_burst(server, BURST))
            print(f"The burst: {dict(burst)}", flush=True)
            for gauge in GAUGES:
                wait_for(lambda: not server.metric(f"tokenwire_{gauge}"), f"no {gauge}")  # noqa: B023
            drain = uvloop.run(_drain(server))
            status = server.popen.wait(60)
            print(f"The drain: {dict(drain)}, and the exit status is {status}", flush=True)
    if status or {*burst, *drain} != {"OK"}:
        sys.exit("Failed: the burst or the drain has lost calls")
    if wrong or memory[-1] - memory[2] > MAX_GROWTH_MB * workers:
        sys.exit(f"Failed: wrong replies {dict(wrong)}, growth {memory[-1] - memory[2]:.0f} MB")


if __name__ == "__main__":
    main()
