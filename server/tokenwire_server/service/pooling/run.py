"""Runs the jobs of an Embed or Rerank call on the engine, a bounded number at a time."""

import asyncio
from typing import Any, Self

from tokenwire_server.engines.base import Vector
from tokenwire_server.service.call_record import OpenCall
from tokenwire_server.service.generation.run import GenerationContext
from tokenwire_server.service.pooling.plan import PoolingPlan

# Enough to fill an engine's batches. More would only make other calls wait behind this one.
_MAX_AT_ONCE = 128


class PoolingRun:
    """Entering takes the call's places in the queue, and leaving frees them."""

    def __init__(self, plan: PoolingPlan[Any], call: OpenCall, context: GenerationContext) -> None:
        self._plan = plan
        self._call = call
        self._context = context
        self._places = min(plan.size, _MAX_AT_ONCE, context.admission.max_sequences)
        self._tokens_read = 0

    def __enter__(self) -> Self:
        self._context.admission.admit(self._places)
        return self

    def __exit__(self, *_: object) -> None:
        self._context.admission.release(self._places)
        self._context.metrics.tokens["prompt"] += self._tokens_read
        self._call.fields["prompt_tokens"] = self._tokens_read

    async def vectors(self) -> list[Vector]:
        if self._call.failure:
            raise self._call.failure
        remaining, results = enumerate(self._plan.jobs), {}

        async def work() -> None:
            for index, job in remaining:
                results[index] = await self._plan.pooler.pool(job)
                self._context.lifecycle.steps += 1
                self._tokens_read += len(job.ids)

        self._call.waiting = asyncio.current_task()
        workers = [asyncio.create_task(work()) for _ in range(self._places)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        self._call.waiting = None
        return [results[index] for index in range(len(results))]
