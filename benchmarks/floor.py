"""What stream64 costs inside vLLM alone: by three ways of taking its tokens."""

import asyncio
import os
import statistics
import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import uvloop

from harness import hub
from harness.processes import SMOLLM2, VLLM_WITHOUT_GPU, running_paced_core
from tokenwire_server.chat.job import Job, Sampling
from tokenwire_server.chat.prompt import Prompt
from tokenwire_server.checkpoint import resolve
from tokenwire_server.engines.base import Generator
from tokenwire_server.engines.vllm.launch import arguments as vllm_arguments
from tokenwire_server.weights.updates import UpdateChecker

STREAMS, TOKENS = 64, 400


def _request() -> tuple[Any, Any]:
    from vllm.inputs import tokens_input
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    options = {"max_tokens": TOKENS, "detokenize": False, "output_kind": RequestOutputKind.DELTA}
    return tokens_input([5] * 40), SamplingParams(**options)


async def through_async_llm(llm: Any) -> None:
    async def stream(number: int) -> None:
        async for _ in llm.generate(*_request(), str(number)):
            pass

    await asyncio.gather(*map(stream, range(STREAMS)))


async def through_our_adapter(engine: Generator) -> None:
    ended = asyncio.Semaphore(0)
    outbox: Any = SimpleNamespace(
        put=lambda report: None if report else ended.release(), put_ids=len
    )
    for _ in range(STREAMS):
        await engine.start(Job(Prompt([5] * 40), Sampling(max_tokens=TOKENS)), outbox)
    for _ in range(STREAMS):
        await ended.acquire()


async def below_async_llm(llm: Any) -> None:
    """No task for each request, and none of vLLM's metrics. Must run before any `generate`."""
    for number in range(STREAMS):
        request = llm.input_processor.process_inputs(str(number), *_request(), ("generate",))
        await llm.engine_core.add_request_async(request)
    tokens = 0
    while tokens < STREAMS * TOKENS:
        outputs = await llm.engine_core.get_output_async()
        tokens += sum(len(output.new_token_ids) for output in outputs.outputs)


async def _report(name: str, work: Callable[[], Awaitable[None]]) -> None:
    costs = []
    for _ in range(3):
        started = time.process_time()
        await work()
        costs.append((time.process_time() - started) / STREAMS / TOKENS * 1e6)
    print(f"{name}: {statistics.median(costs):.1f} CPU µs per token")


async def _measure(engine: Any) -> None:
    await _report("below AsyncLLM", partial(below_async_llm, engine._llm))
    await _report("AsyncLLM, through our adapter", partial(through_our_adapter, engine))
    await _report("AsyncLLM.generate", partial(through_async_llm, engine._llm))
    engine.close()


def main() -> None:
    os.environ.update(VLLM_WITHOUT_GPU, VLLM_LOGGING_LEVEL="ERROR")
    with running_paced_core() as (_, flags):
        values = {
            "model": SMOLLM2,
            "revision": hub.commit_of(SMOLLM2),
            **vllm_arguments.parse_flags(flags),
        }
        from tokenwire_server.engines.vllm.core import Launch
        from tokenwire_server.engines.vllm.engine import VllmEngine

        launch = Launch(vllm_arguments.engine_arguments(values))
        uvloop.run(_measure(VllmEngine(launch, UpdateChecker(resolve(SMOLLM2, weights=False)))))


if __name__ == "__main__":
    main()
