"""Pauses, updates of the weights, and sleep: the order of their steps, and what a failure leaves.

The engine generates only while nobody has paused it, it is awake, and its weights are whole.
This runs in the leader, which tells every worker what it decides.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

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
from tokenwire_server.service.admin.engine_access import EngineAccess, EngineStatus
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.state.gate import FIRST_VERSION
from tokenwire_server.startup import one_line

log = logging.getLogger(__name__)

_PARTS = ("weights", "kv_cache")
_LONGEST_VERSION = 256


class Weights:
    def __init__(self, model: ServedModel, access: EngineAccess, workers: WorkerGroup) -> None:
        self._model = model
        self._engine = access.engine
        self._access = access
        self._workers = workers
        self._version = FIRST_VERSION
        self._is_closed = False
        self._refusal = ""
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[pb.EngineState]] = set()
        self._updates = 0
        self._is_held = False
        self._is_frozen = False
        self._is_receiving = False
        self._cache_label = ""
        self._asleep: set[str] = set()
        self._incomplete = ""  # Why the weights must not be used.

    @property
    def state(self) -> pb.EngineState:
        reason = (self._obstacle or "an admin paused the engine") if self._is_closed else ""
        return pb.EngineState(
            weights_version=self._version, pause_reason=reason, is_asleep=bool(self._asleep)
        )

    async def pause(self, request: pb.PauseRequest) -> pb.EngineState:
        async def pause() -> None:
            await self._halt(request.mode)
            self._is_held = True

        self._model.require(Capability.PAUSE)
        _check_mode(request.mode, "mode")
        if request.mode == pb.PAUSE_MODE_ABORT:  # Whoever has the turn may be waiting for them.
            await self._workers.everywhere(self._access.abort_calls)
        return await self._in_turn(pause)

    async def resume(self, _: pb.ResumeRequest) -> pb.EngineState:
        async def resume() -> None:
            if self._obstacle:
                raise InvalidRequestError(f"the engine cannot resume: {self._obstacle}")
            self._is_held = False

        return await self._in_turn(resume)

    async def reset_prefix_cache(self, request: pb.ResetPrefixCacheRequest) -> pb.EngineState:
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
            if self._is_receiving:
                raise InvalidRequestError("the weights are being transferred; finish that first")
            yield

    async def update(self, request: pb.UpdateWeightsRequest) -> pb.EngineState:
        async def update() -> None:
            self._require_awake_weights()
            weights = await asyncio.to_thread(self._engine.weights.check, request.path)
            await self._halt_for_new_weights(request.mode, "mode")
            await self._give_up_transfer()
            self._incomplete = "the weights are being updated"
            await self._publish()
            with self._changing_weights():
                await self._engine.weights.load(weights)
            self._finish_update(request.version)

        self._model.require(Capability.UPDATE_WEIGHTS)
        if not request.path or "\0" in request.path or len(request.path) > 4096:
            raise InvalidRequestError("must name a folder", field="path")
        _check_version(request.version, "version")
        _check_mode(request.mode, "mode")
        return await self._in_turn(update)

    async def transfer(self, request: pb.TransferWeightsRequest) -> pb.EngineState:
        engine = self._colocation(Capability.TRANSFER_WEIGHTS)
        step = request.WhichOneof("step")

        async def start() -> None:
            self._require_awake_weights()
            if engine.transfers_patches and self._incomplete:
                raise InvalidRequestError(
                    f"patches need whole weights, and {self._incomplete}; update from a folder"
                )
            await self._halt_for_new_weights(request.start, "start")
            await self._give_up_transfer()
            self._incomplete = "the weights are being transferred"
            with self._changing_weights():
                await engine.start_transfer()
            self._is_receiving = True

        async def go_on(work: Callable[[], Awaitable[None]]) -> None:
            if not self._is_receiving:
                raise InvalidRequestError("needs a transfer that has begun", field=str(step))
            if step == "finish" and (problem := engine.transfer_problem()):
                # The transfer stays open, so that the trainer can send the rest.
                self._incomplete = self._refusal = f"the transfer is not whole: {problem}"
                log.error("Paused and unready: %s", self._incomplete)
                raise InvalidRequestError(self._incomplete)
            with self._changing_weights():
                await work()
            if step == "finish":
                self._finish_update(request.finish)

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

    async def sleep(self, request: pb.SleepRequest) -> pb.EngineState:
        engine = self._colocation(Capability.SLEEP)

        async def sleep() -> None:
            if self._asleep:
                raise InvalidRequestError("the engine is already asleep; wake it first")
            # vLLM goes on with its jobs as soon as it wakes, whatever its weights are by then.
            await self._halt(pb.PAUSE_MODE_ABORT if request.abort else pb.PAUSE_MODE_FINISH)
            await self._give_up_transfer()
            self._asleep = set(_PARTS)
            if request.discard_weights:
                self._incomplete = "the weights were discarded, and need an update"
            await engine.sleep(request.discard_weights)

        return await self._in_turn(sleep)

    async def wake(self, request: pb.WakeRequest) -> pb.EngineState:
        engine = self._colocation(Capability.SLEEP)

        async def wake() -> None:
            if parts := sorted(self._asleep & set(request.parts or _PARTS)):
                await engine.wake(parts)
                self._asleep -= set(parts)
                self._is_frozen = bool(self._asleep)

        if not set(request.parts) <= set(_PARTS):
            raise InvalidRequestError(f"may have only {' and '.join(_PARTS)}", field="parts")
        return await self._in_turn(wake)

    @property
    def _obstacle(self) -> str:
        return "the engine is asleep" if self._asleep else self._incomplete

    async def _in_turn(self, work: Callable[[], Awaitable[None]]) -> pb.EngineState:
        """A caller may leave while it waits for its turn. Once begun, the work runs to its end."""

        async def run() -> pb.EngineState:
            try:
                try:
                    await work()
                finally:
                    await self._publish()  # A new version is known everywhere before any step.
                    await self._go_on_if_able()
            except TokenwireError:
                raise
            except Exception as error:
                log.exception("The engine failed on an admin call")
                raise InternalError(f"the engine failed: {one_line(error)}") from None
            finally:
                self._turn.release()
            return self.state

        await self._turn.acquire()
        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.remove)
        return await asyncio.shield(task)

    async def _halt(self, mode: int, clear_caches: bool = False) -> None:
        access, everywhere = self._access, self._workers.everywhere
        self._is_closed = True
        await self._publish()
        await everywhere(access.until_submitted)
        if mode == pb.PAUSE_MODE_ABORT:
            await everywhere(access.abort_calls)
        elif mode == pb.PAUSE_MODE_FINISH and any(await everywhere(access.has_jobs)):
            if self._obstacle:
                raise InvalidRequestError(f"running calls cannot finish: {self._obstacle}")
            await self._thaw()
            await self._publish()
            await everywhere(access.until_idle)
        if not self._asleep and (clear_caches or not self._is_frozen):
            self._is_frozen = True
            await self._publish()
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
        if self._is_receiving and self._engine.colocation:
            self._is_receiving = False
            self._incomplete = "a transfer of the weights was given up, and an update must follow"
            with suppress(Exception):
                await self._engine.colocation.finish_transfer()

    async def _go_on_if_able(self) -> None:
        if not (self._is_held or self._obstacle) and self._is_closed:
            await self._thaw()
            self._is_closed = False
            await self._publish()

    async def _thaw(self) -> None:
        if self._is_frozen:
            await self._engine.weights.thaw()
        self._is_frozen = False

    async def _publish(self) -> None:
        status = EngineStatus(
            version=self._version,
            cache_label=self._cache_label,
            pause_reason=self.state.pause_reason,
            refusal=self._refusal,
            is_frozen=self._is_frozen,
        )
        await self._workers.everywhere(self._access.adopt, status)

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._is_receiving = False
            self._incomplete = self._refusal = (
                f"an update of the weights failed, and another must succeed: {one_line(error)}"
            )
            log.exception("Paused and unready: %s", self._incomplete)
            raise InternalError(self._incomplete) from None

    def _finish_update(self, version: str) -> None:
        self._updates += 1
        self._version = version or f"update-{self._updates}"
        if self._engine.weights.shares_cache:  # Only a name that the trainer gave is shared.
            self._cache_label = version or secrets.token_hex()
        self._incomplete = self._refusal = ""
        self._is_receiving = False
        log.info("The weights are now version %r", self._version)

    def _require_awake_weights(self) -> None:
        if "weights" in self._asleep:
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
