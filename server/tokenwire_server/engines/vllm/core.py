"""A running AsyncLLM, whichever kind of work its model does."""

import asyncio
import itertools
import os
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from vllm import envs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.vllm.arguments import engine_config
from tokenwire_server.engines.vllm.compiling import CompilerWatch
from tokenwire_server.engines.vllm.shared import EngineClientSlot
from tokenwire_server.engines.vllm.signals import shielding_children
from tokenwire_server.startup import StartupError, one_line


@contextmanager
def starting() -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        raise StartupError(f"vLLM failed to start: {one_line(error)}") from error


class Launch:
    """vLLM's arguments, and the configuration that it makes of them."""

    def __init__(self, arguments: Any, seat: EngineClientSlot | None = None) -> None:
        """Without a `seat`, this process starts an engine of its own."""
        self.arguments = arguments
        self.seat = seat
        if seat:
            arguments._api_process_count, arguments._api_process_rank = seat.count, seat.index
        with starting():
            self.config = engine_config(arguments)

    def client_options(self) -> dict[str, Any]:
        if not (seat := self.seat):
            return {}
        addresses = seat.receive_sockets().client_addresses()
        return {
            "client_addresses": addresses,
            "client_count": seat.count,
            "client_index": seat.index,
        }


class _StepCounter(StatLoggerBase):  # type: ignore[misc]
    """vLLM reports to its statistics loggers after each step, also one that gave no token."""

    def __init__(self) -> None:
        self.steps = 0

    def record(self, *_: Any, **__: Any) -> None:
        self.steps += 1

    def log_engine_initialized(self) -> None:
        pass


class VllmCore:
    name = "vllm"

    def __init__(self, launch: Launch) -> None:
        """Blocks until the weights are loaded. Call it outside the event loop's thread."""
        arguments, config = launch.arguments, launch.config
        self._counter = counter = _StepCounter()
        with starting(), shielding_children():
            self._llm = AsyncLLM.from_vllm_config(
                config,
                usage_context=UsageContext.OPENAI_API_SERVER,
                stat_loggers=[lambda *_: counter],
                enable_log_requests=arguments.enable_log_requests,
                aggregate_engine_logging=arguments.aggregate_engine_logging,
                disable_log_stats=arguments.disable_log_stats,
                **launch.client_options(),
            )
        envs.enable_envs_cache()  # Otherwise vLLM reads its variables anew for each request.
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        self.missing: dict[Capability, str] = {}
        if config.scheduler_config.policy != "priority":
            self.missing[Capability.PRIORITY] = (
                "vLLM was started without --scheduling-policy priority"
            )
        seat = launch.seat
        self._ids = map(str, itertools.count(seat.index, seat.count) if seat else itertools.count())
        self._tasks: set[asyncio.Task[None]] = set()
        self._compilers = CompilerWatch(os.getppid() if seat else os.getpid())
        self._times_seen_compiling = 0

    @property
    def heartbeat(self) -> int:
        return self._counter.steps + self._times_seen_compiling

    @property
    def active_jobs(self) -> int:
        return int(self._llm.output_processor.get_num_unfinished_requests())

    @property
    def is_dead(self) -> bool:
        return bool(self._llm.errored)

    def begin(self) -> None:
        # vLLM would wait for a request, but it reports a step without tokens to any one worker.
        self._llm._run_output_handler()
        self._spawn(self._log_statistics())
        self._spawn(self._watch_compilers())

    def close(self) -> None:
        self._llm.shutdown()

    def _new_request_id(self) -> str:
        """vLLM aborts every request that shares an id, so a caller's id is never used."""
        return next(self._ids)

    async def _log_statistics(self) -> None:
        """vLLM's loggers hold what they record until they are told to write it."""
        while not self.is_dead:
            await asyncio.sleep(envs.VLLM_LOG_STATS_INTERVAL)
            await self._llm.do_log_stats()

    async def _watch_compilers(self) -> None:
        while not self.is_dead:
            steps = self._counter.steps
            await asyncio.sleep(0.5)
            if self.active_jobs and steps == self._counter.steps:
                self._times_seen_compiling += await asyncio.to_thread(self._compilers.has_worked)

    def _abort(self, request_id: str) -> None:
        async def abort() -> None:
            if not self.is_dead:
                await self._llm.abort(request_id)

        self._spawn(abort())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task, and holds it until it ends: the event loop alone would not."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task
