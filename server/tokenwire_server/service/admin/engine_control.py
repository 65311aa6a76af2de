"""Pauses, updates of the weights, and sleep: the order of their steps, and what a failure leaves.

This runs in the leader, which tells every worker each new `EngineState`.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from tokenwire.errors import (
    AbortedError,
    InternalError,
    InvalidRequestError,
    TokenwireError,
    UnsupportedError,
)
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_server.chat.capability import Capability
from tokenwire_server.engines.base import Colocation
from tokenwire_server.intake import json_text
from tokenwire_server.intake.workers import WorkerGroup
from tokenwire_server.service.admin.engine_access import EngineAccess
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.state.engine_state import EngineState, Flow, Weights
from tokenwire_server.startup import one_line

log = logging.getLogger(__name__)

EngineRequest = (
    pb.PauseRequest
    | pb.ResumeRequest
    | pb.ResetPrefixCacheRequest
    | pb.UpdateWeightsRequest
    | pb.TransferWeightsRequest
    | pb.SleepRequest
    | pb.WakeRequest
)
_PARTS = ("weights", "kv_cache")
_LONGEST_VERSION = 256


class EngineControl:
    def __init__(self, model: ServedModel, access: EngineAccess, workers: WorkerGroup) -> None:
        self._model = model
        self._engine = access.engine
        self._access = access
        self._workers = workers
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[pb.EngineState]] = set()
        self._updates = 0

    async def carry_out(self, request: EngineRequest) -> pb.EngineState:
        match request:
            case pb.PauseRequest():
                return await self._pause(request)
            case pb.ResumeRequest():
                return await self._in_turn(self._resume)
            case pb.ResetPrefixCacheRequest():
                return await self._reset_prefix_cache(request)
            case pb.UpdateWeightsRequest():
                return await self._update(request)
            case pb.TransferWeightsRequest():
                return await self._transfer(request)
            case pb.SleepRequest():
                return await self._sleep(request)
            case pb.WakeRequest():
                return await self._wake(request)

    async def _pause(self, request: pb.PauseRequest) -> pb.EngineState:
        async def pause() -> None:
            await self._halt(request.mode)
            await self._publish(replace(self._state, is_held=True))

        self._model.require(Capability.PAUSE)
        _check_mode(request.mode, "mode")
        if request.mode == pb.PAUSE_MODE_ABORT:  # Whoever has the turn may be waiting for them.
            await self._workers.everywhere(self._access.abort_calls)
        return await self._in_turn(pause)

    async def _resume(self) -> None:
        if obstacle := self._state.obstacle:
            raise InvalidRequestError(f"the engine cannot resume: {obstacle}")
        await self._publish(replace(self._state, is_held=False))

    async def _reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.EngineState:
        weights = self._engine.weights
        running = request.reset_running_requests or not request.HasField("reset_running_requests")
        external = request.reset_external
        if not request.HasField("reset_external"):
            external = not weights.shares_cache

        async def reset() -> None:
            if not await weights.reset_prefix_cache(running, external):
                raise AbortedError("the prefix cache is in use, and was not emptied; try again")

        return await self._in_turn(reset)

    @asynccontextmanager
    async def steady(self) -> AsyncIterator[None]:
        """For other work on the GPUs' weights, such as loading an adapter."""
        async with self._turn:
            self._require_awake_weights()
            if self._state.is_receiving:
                raise InvalidRequestError("the weights are being transferred; finish that first")
            yield

    async def _update(self, request: pb.UpdateWeightsRequest) -> pb.EngineState:
        async def update() -> None:
            self._require_awake_weights()
            weights = await asyncio.to_thread(self._engine.weights.check, request.path)
            await self._halt_for_new_weights(request.mode, "mode")
            await self._give_up_transfer()
            await self._set_weights(Weights.LOADING)
            await self._change_weights(self._engine.weights.load(weights))
            await self._finish_update(request.version)

        self._model.require(Capability.UPDATE_WEIGHTS)
        if not request.path or "\0" in request.path or len(request.path) > 4096:
            raise InvalidRequestError("must name a folder", field="path")
        _check_version(request.version, "version")
        _check_mode(request.mode, "mode")
        return await self._in_turn(update)

    async def _transfer(self, request: pb.TransferWeightsRequest) -> pb.EngineState:
        engine = self._colocation(Capability.TRANSFER_WEIGHTS)
        step = request.WhichOneof("step")

        async def start() -> None:
            self._require_awake_weights()
            if engine.transfers_patches and (problem := self._state.weights_problem):
                raise InvalidRequestError(
                    f"patches need whole weights, and {problem}; update from a folder"
                )
            await self._halt_for_new_weights(request.start, "start")
            await self._give_up_transfer()
            await self._set_weights(Weights.RECEIVING)
            await self._change_weights(engine.start_transfer())

        async def go_on(work: Callable[[], Awaitable[None]]) -> None:
            if not self._state.is_receiving:
                raise InvalidRequestError("needs a transfer that has begun", field=str(step))
            if step == "finish" and (problem := engine.transfer_problem()):
                await self._set_weights(Weights.LACKING, problem)
                log.error("Paused and unready: %s", self._state.failure)
                raise InvalidRequestError(self._state.failure)
            await self._change_weights(work())
            if step == "finish":
                await self._finish_update(request.finish)

        async def change_trainer(work: Callable[[], Awaitable[None]]) -> None:
            await self._give_up_transfer()
            await work()

        match step:
            case "init_info":
                info = json_text.load_json_object(request.init_info, step)
                return await self._in_turn(lambda: change_trainer(lambda: engine.connect(info)))
            case "disconnect" if request.disconnect:
                return await self._in_turn(lambda: change_trainer(engine.disconnect))
            case "start":
                _check_mode(request.start, step)
                return await self._in_turn(start)
            case "update_info":
                update = json_text.load_valid_json(request.update_info, step)
                return await self._in_turn(lambda: go_on(lambda: engine.receive(update)))
            case "finish":
                _check_version(request.finish, step)
                return await self._in_turn(lambda: go_on(engine.finish_transfer))
        raise InvalidRequestError("is required", field="step")

    async def _sleep(self, request: pb.SleepRequest) -> pb.EngineState:
        engine = self._colocation(Capability.SLEEP)

        async def sleep() -> None:
            if self._state.asleep:
                raise InvalidRequestError("the engine is already asleep; wake it first")
            # vLLM goes on with its jobs as soon as it wakes, whatever its weights are by then.
            await self._halt(pb.PAUSE_MODE_ABORT if request.abort else pb.PAUSE_MODE_FINISH)
            await self._give_up_transfer()
            await self._publish(replace(self._state, asleep=frozenset(_PARTS)))
            if request.discard_weights:
                await self._set_weights(Weights.DISCARDED)
            await engine.sleep(request.discard_weights)

        return await self._in_turn(sleep)

    async def _wake(self, request: pb.WakeRequest) -> pb.EngineState:
        engine = self._colocation(Capability.SLEEP)

        async def wake() -> None:
            if parts := self._state.asleep & set(request.parts or _PARTS):
                await engine.wake(sorted(parts))
                state = replace(self._state, asleep=self._state.asleep - parts)
                await self._publish(state if state.asleep else state.with_flow(Flow.CLOSED))

        if not set(request.parts) <= set(_PARTS):
            raise InvalidRequestError(f"may have only {' and '.join(_PARTS)}", field="parts")
        return await self._in_turn(wake)

    @property
    def _state(self) -> EngineState:
        return self._access.state

    async def _in_turn(self, work: Callable[[], Awaitable[None]]) -> pb.EngineState:
        """A caller may leave while it waits for its turn. Once begun, the work runs to its end."""

        async def run() -> pb.EngineState:
            try:
                try:
                    await work()
                finally:
                    await self._go_on_if_able()
            except TokenwireError:
                raise
            except Exception as error:
                log.exception("The engine failed on an admin call")
                raise InternalError(f"the engine failed: {one_line(error)}") from None
            finally:
                self._turn.release()
            state = self._state
            return pb.EngineState(
                weights_version=state.version,
                pause_reason=state.pause_reason,
                is_asleep=bool(state.asleep),
            )

        await self._turn.acquire()
        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.remove)
        return await asyncio.shield(task)

    async def _halt(self, mode: int, clear_caches: bool = False) -> None:
        access, everywhere = self._access, self._workers.everywhere
        if self._state.flow is Flow.OPEN:
            await self._set_flow(Flow.CLOSED)
        await everywhere(access.until_submitted)
        if mode == pb.PAUSE_MODE_ABORT:
            await everywhere(access.abort_calls)
        elif mode == pb.PAUSE_MODE_FINISH and any(await everywhere(access.has_jobs)):
            if obstacle := self._state.obstacle:
                raise InvalidRequestError(f"running calls cannot finish: {obstacle}")
            await self._thaw()
            await everywhere(access.until_idle)
        if not self._state.asleep and (clear_caches or self._state.flow is not Flow.FROZEN):
            await self._set_flow(Flow.FROZEN)
            await everywhere(access.until_submitted)  # A running call may have begun another job.
            await self._engine.weights.freeze(clear_caches)
            await everywhere(access.catch_up)

    async def _halt_for_new_weights(self, mode: int, field: str) -> None:
        keeps_jobs = mode not in (pb.PAUSE_MODE_FINISH, pb.PAUSE_MODE_ABORT)
        if keeps_jobs and self._engine.weights.shares_cache:
            await self._halt(mode)
            if any(await self._workers.everywhere(self._access.has_jobs)):
                raise UnsupportedError(
                    "running calls cannot be kept, as they would mix two versions in the KV "
                    "connector's shared store; let them finish, or abort them",
                    field=field,
                )
        await self._halt(mode, clear_caches=True)

    async def _give_up_transfer(self) -> None:
        """A trainer may have died halfway. vLLM begins no update until that one is closed."""
        if self._state.is_receiving and self._engine.colocation:
            await self._set_weights(Weights.ABANDONED)
            with suppress(Exception):
                await self._engine.colocation.finish_transfer()

    async def _go_on_if_able(self) -> None:
        state = self._state
        if state.flow is not Flow.OPEN and not (state.is_held or state.obstacle):
            await self._thaw()
            await self._set_flow(Flow.OPEN)

    async def _thaw(self) -> None:
        if self._state.flow is Flow.FROZEN:
            await self._engine.weights.thaw()
            await self._set_flow(Flow.CLOSED)

    async def _change_weights(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            await self._set_weights(Weights.FAILED, one_line(error))
            log.exception("Paused and unready: %s", self._state.failure)
            raise InternalError(self._state.failure) from None

    async def _finish_update(self, version: str) -> None:
        self._updates += 1
        state = self._state.with_weights(Weights.WHOLE)
        if self._engine.weights.shares_cache:  # Only a name that the trainer gave is shared.
            state = replace(state, cache_label=version or secrets.token_hex())
        await self._publish(replace(state, version=version or f"update-{self._updates}"))
        log.info("The weights are now version %r", self._state.version)

    async def _set_flow(self, flow: Flow) -> None:
        await self._publish(self._state.with_flow(flow))

    async def _set_weights(self, weights: Weights, cause: str = "") -> None:
        await self._publish(self._state.with_weights(weights, cause))

    async def _publish(self, state: EngineState) -> None:
        await self._workers.everywhere(self._access.adopt, state)

    def _require_awake_weights(self) -> None:
        if "weights" in self._state.asleep:
            raise InvalidRequestError("the engine is asleep; wake its weights first")

    def _colocation(self, capability: Capability) -> Colocation:
        self._model.require(capability)
        assert self._engine.colocation
        return self._engine.colocation


def _check_mode(mode: int, field: str) -> None:
    if mode not in pb.PauseMode.values():
        raise InvalidRequestError(f"{mode} is not a PauseMode", field=field)


def _check_version(version: str, field: str) -> None:
    if len(version) > _LONGEST_VERSION or not version.isprintable():
        problem = f"must have at most {_LONGEST_VERSION} printable characters"
        raise InvalidRequestError(problem, field=field)
