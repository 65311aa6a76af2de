"""The RPCs of AdminService. Any worker takes them, and the leader carries them out."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from google.protobuf.message import Message

from tokenwire.errors import UnsupportedError
from tokenwire.v1 import admin_pb2 as pb
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.workers import WorkerGroup
from tokenwire_server.service.admin.adapters import Adapters
from tokenwire_server.service.admin.engine_access import EngineAccess
from tokenwire_server.service.admin.engine_control import EngineControl, EngineRequest
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.state.shared import SharedState
from tokenwire_server.service.tasks import GenerateTask


class Admin(Protocol):
    async def load_adapter(
        self, request: pb.LoadAdapterRequest, caller: Caller
    ) -> pb.LoadAdapterResponse: ...

    async def unload_adapter(
        self, request: pb.UnloadAdapterRequest, caller: Caller
    ) -> pb.UnloadAdapterResponse: ...

    async def control_engine(self, request: EngineRequest, caller: Caller) -> pb.EngineState:
        """Takes each of the RPCs that return the engine's state."""


def method_of(request: Message) -> str:
    """The name of the RPC of AdminService that takes this request."""
    return request.DESCRIPTOR.name.removesuffix("Request")


class LocalAdmin:
    def __init__(
        self,
        adapters: Adapters,
        workers: WorkerGroup,
        open_call: Callable[[str, Caller], AbstractContextManager[object]],
        ready_model: Callable[[], ServedModel],
    ) -> None:
        """`open_call` records a call and checks its key. `ready_model` raises if there is none."""
        self._adapters = adapters
        self._workers = workers
        self._open_call = open_call
        self._ready_model = ready_model
        self._control: EngineControl | None = None
        workers.join(self)

    def attach(self, model: ServedModel, shared: SharedState) -> None:
        if isinstance(model.task, GenerateTask):
            access = EngineAccess(model.task.engine, shared.gate, shared.lifecycle)
            self._control = EngineControl(model, access, self._workers)
            self._workers.join(access)

    async def load_adapter(
        self, request: pb.LoadAdapterRequest, caller: Caller
    ) -> pb.LoadAdapterResponse:
        with self._open_call(method_of(request), caller):
            return await self._workers.at_leader(self._load_adapter, request)

    async def unload_adapter(
        self, request: pb.UnloadAdapterRequest, caller: Caller
    ) -> pb.UnloadAdapterResponse:
        with self._open_call(method_of(request), caller):
            return await self._workers.at_leader(self._unload_adapter, request)

    async def control_engine(self, request: EngineRequest, caller: Caller) -> pb.EngineState:
        with self._open_call(method_of(request), caller):
            return await self._workers.at_leader(self._control_engine, request)

    async def _load_adapter(self, request: pb.LoadAdapterRequest) -> pb.LoadAdapterResponse:
        steady = self._control.steady if self._control else nullcontext
        replaced = await self._adapters.load(
            self._ready_model(), request.name, request.path, steady
        )
        return pb.LoadAdapterResponse(replaced=replaced)

    async def _unload_adapter(self, request: pb.UnloadAdapterRequest) -> pb.UnloadAdapterResponse:
        await self._adapters.unload(self._ready_model(), request.name)
        return pb.UnloadAdapterResponse()

    async def _control_engine(self, request: EngineRequest) -> pb.EngineState:
        task = self._ready_model().task
        if not self._control:
            raise UnsupportedError(f"{method_of(request)} is not supported: {task.explanation}")
        return await self._control.carry_out(request)
