"""The steps of one Embed, Rerank or Classify call, from its checked request to its response."""

import asyncio
from functools import partial
from typing import Any

from tokenwire_server.engines.base import Vector
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.threads import Pool, Threads, pool_for
from tokenwire_server.service.pooling.plan import PoolingPlan, Response
from tokenwire_server.service.state.open_call import OpenCall
from tokenwire_server.service.state.shared import SharedState

_MOST_VECTORS_ON_THE_LOOP = 8


async def pool(
    plan: PoolingPlan[Response], size: int, call: OpenCall, shared: SharedState, threads: Threads
) -> Response:
    """`size` is that of the request, in bytes."""
    admission, memory = shared.admission, call.caller.memory
    at_once = min(plan.size, admission.most_at_once)
    with admission.admit(at_once, memory) as places:
        call.fields["prompt_tokens"] = 0
        cost = costs.pooling(size, plan.size * plan.pooler.dimensions)
        where = pool_for(size)
        if plan.renders:
            cost += costs.prompting(size)
            where = where or (Pool.SLOW_PER_BYTE if plan.size > _MOST_VECTORS_ON_THE_LOOP else None)
        with call.queue_wait:
            await places.take(plan.priority)
            await threads.run(where, plan.prepare, memory.preparation, cost)
        places.note_submitted()
        vectors = await _run_jobs(plan, at_once, call, shared)
    where = Pool.ORDINARY if plan.size > _MOST_VECTORS_ON_THE_LOOP else None
    response = await threads.run(where, partial(plan.response, vectors), memory.only_reply())
    response.weights_version = shared.gate.state.version
    return response


async def _run_jobs(
    plan: PoolingPlan[Any], at_once: int, call: OpenCall, shared: SharedState
) -> list[Vector]:
    remaining, vectors = enumerate(plan.jobs), {}

    async def run_remaining() -> None:
        for index, job in remaining:
            vectors[index] = await plan.pooler.pool(job)
            shared.lifecycle.steps += 1
            shared.metrics.tokens["prompt"] += len(job.ids)
            call.fields["prompt_tokens"] += len(job.ids)

    with call.engine_wait:
        tasks = [asyncio.create_task(run_remaining()) for _ in range(at_once)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
    return [vectors[index] for index in range(len(vectors))]
