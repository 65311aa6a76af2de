"""A running AsyncLLM, whichever kind of work its model does."""

import asyncio
import itertools
import os
from collections.abc import Coroutine
from typing import Any

from vllm import envs
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.loggers import StatLoggerBase

from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.vllm.compiling import CompilerWatch
from tokenwire_server.engines.vllm.facts import facts_of
from tokenwire_server.engines.vllm.launch.arguments import engine_config, reporting_start_failure
from tokenwire_server.engines.vllm.launch.shared import EngineClientSlot
from tokenwire_server.engines.vllm.launch.signals import shielding_children


class Launch:
    """vLLM's arguments, and the configuration that it makes of them."""

    def __init__(self, arguments: Any, slot: EngineClientSlot | None = None) -> None:
        """With a `slot`, this process connects to the shared engine. Without, it starts one."""
        self.arguments = arguments
        self.slot = slot
        self.workers, self.index = (slot.count, slot.index) if slot else (1, 0)
        with reporting_start_failure():
            self.config = engine_config(arguments, self.workers, self.index)

    def client_options(self) -> dict[str, Any]:
        if not self.slot:
            return {}
        return {
            "client_addresses": self.slot.receive_sockets().client_addresses(),
            "client_count": self.workers,
            "client_index": self.index,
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
        with reporting_start_failure(), shielding_children():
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
        self.facts = facts_of(self._llm, config)
        self.context_length: int = config.model_config.max_model_len
        self.vocab_size: int = config.model_config.get_vocab_size()
        self.missing: dict[Capability, str] = {}
        if config.scheduler_config.policy != "priority":
            self.missing[Capability.PRIORITY] = (
                "vLLM was started without --scheduling-policy priority"
            )
        self._ids = map(str, itertools.count(launch.index, launch.workers))  # Unique to a worker.
        self._tasks: set[asyncio.Task[None]] = set()
        self._compilers = CompilerWatch(os.getppid() if launch.slot else os.getpid())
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
        # vLLM would start reading outputs at this worker's first request. That is too late, as
        # the engine may report a step without tokens to a worker that has had none.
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
