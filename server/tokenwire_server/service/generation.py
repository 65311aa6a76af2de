"""Runs a plan's choices on the engine, as one stream of chunks."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from tokenwire.errors import InternalError, InvalidRequestError, OverloadedError
from tokenwire_server.engines.base import Engine
from tokenwire_server.output.choice import Choice
from tokenwire_server.output.reply import Delta
from tokenwire_server.service.calls import OpenCall
from tokenwire_server.service.lifecycle import Lifecycle
from tokenwire_server.service.plans import Chunk, Plan
from tokenwire_server.service.time_slices import TimeSlices
from tokenwire_server.telemetry.metrics import Metrics


class Generator:
    def __init__(self, max_sequences: int, lifecycle: Lifecycle, metrics: Metrics) -> None:
        self._max_sequences = max_sequences
        self._lifecycle = lifecycle
        self._metrics = metrics
        self._admitted = 0
        self._started = 0
        self._slices = TimeSlices()
        metrics.gauge("sequences", "Choices that are queued or generating.", lambda: self._admitted)
        metrics.gauge(
            "queued_sequences",
            "Choices that have no token yet.",
            lambda: self._admitted - self._started,
        )

    def admit(self, count: int) -> None:
        if count > self._max_sequences:
            raise InvalidRequestError(
                f"times the prompts is {count}, and the server runs {self._max_sequences} at most",
                field="sampling.n",
                numbers={"value": count, "limit": self._max_sequences},
            )
        if self._admitted + count > self._max_sequences:
            raise OverloadedError(
                f"the server is full: {self._admitted} of {self._max_sequences} sequences in use",
                numbers={"limit": self._max_sequences},
                retry_after=1,
            )
        self._admitted += count

    def release(self, count: int) -> None:
        self._admitted -= count

    async def stream(self, plan: Plan[Chunk], call: OpenCall) -> AsyncGenerator[Chunk, None]:
        engine = plan.model.engine
        assert engine
        runs = [self._run(engine, choice, call) for choice in plan.choices]
        unfinished = len(runs)
        task = call.waiting = asyncio.current_task()
        try:
            if call.failure:
                raise call.failure
            async with aclosing(runs[0] if len(runs) == 1 else _merge(runs)) as deltas:
                async for delta in deltas:
                    if (chunk := plan.chunk(delta)) is None:
                        continue
                    if delta.finish and not (unfinished := unfinished - 1):
                        chunk.usage.CopyFrom(plan.usage())
                    call.waiting = None
                    yield chunk
                    if call.failure and unfinished:
                        raise call.failure
                    call.waiting = task
        except asyncio.CancelledError:
            if call.failure and task and not task.uncancel():
                raise call.failure from None
            raise
        finally:
            call.waiting = None
            self._count(plan, call)

    async def _run(
        self, engine: Engine, choice: Choice, call: OpenCall
    ) -> AsyncGenerator[Delta, None]:
        lifecycle, between_tokens = self._lifecycle, self._metrics.between_tokens
        last = 0.0
        try:
            async with aclosing(engine.generate(choice.job)) as steps:
                async for step in steps:
                    lifecycle.steps += 1
                    now = time.monotonic()
                    if last:
                        between_tokens.observe((now - last) / len(step.token_ids))
                    else:
                        self._started += 1
                        self._metrics.first_token.observe(now - call.started)
                    last = now
                    if turn := self._slices.take(now):
                        await turn
                    delta = choice.feed(step)
                    if delta.finish:
                        break
                    yield delta
                else:
                    raise InternalError("the engine ended the sequence without finishing it")
            # The engine's job is closed by now, however slowly the caller reads.
            yield delta
        finally:
            self._started -= bool(last)

    def _count(self, plan: Plan[Chunk], call: OpenCall) -> None:
        usage, tokens = plan.usage(), self._metrics.tokens
        tokens["prompt"] += usage.prompt_tokens
        tokens["cached"] += usage.cached_tokens
        tokens["completion"] += usage.completion_tokens
        tokens["unknown"] += sum(choice.unknown_tokens for choice in plan.choices)
        call.fields["prompt_tokens"] = usage.prompt_tokens
        call.fields["completion_tokens"] = usage.completion_tokens


async def _merge(runs: list[AsyncGenerator[Delta, None]]) -> AsyncGenerator[Delta, None]:
    queue: asyncio.Queue[Delta | Exception] = asyncio.Queue(len(runs))

    async def pump(run: AsyncGenerator[Delta, None]) -> None:
        try:
            async with aclosing(run):
                async for delta in run:
                    await queue.put(delta)
        except Exception as error:
            await queue.put(error)

    pumps = [asyncio.create_task(pump(run)) for run in runs]
    try:
        for _ in runs:
            while True:
                if isinstance(item := await queue.get(), Exception):
                    raise item
                yield item
                if item.finish:
                    break
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)
