"""One vLLM engine for several workers, started as `vllm serve --api-server-count` starts it."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenwire_server.engines.vllm.launch.arguments import engine_config, reporting_start_failure
from tokenwire_server.engines.vllm.launch.signals import shielding_children
from tokenwire_server.startup import StartupError


@dataclass(frozen=True)
class Sockets:
    """A worker's ends of the engine's connections. They can be sent through a pipe."""

    addresses: dict[str, Any]
    counters: Path | None
    """A file that all workers map, if vLLM is to limit its queue."""

    def client_addresses(self) -> dict[str, Any]:
        if not self.counters:
            return self.addresses
        with self.counters.open("r+b") as file:
            counters = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        return self.addresses | {"mp_admission_counters": counters}


@dataclass(frozen=True)
class EngineClientSlot:
    """Which of the shared engine's `count` clients a worker is, and how it connects."""

    index: int
    count: int
    receive_sockets: Callable[[], Sockets]
    """Blocks until the engine has loaded its weights."""


class SharedEngine:
    """The engine's processes, as the supervisor of the workers holds them."""

    @reporting_start_failure()
    def __init__(self, arguments: Any, workers: int, folder: Path) -> None:
        """Blocks until the weights are loaded."""
        from vllm.v1.engine.utils import bind_engine_zmq_listeners, launch_core_engines
        from vllm.v1.executor import Executor

        config = engine_config(arguments, workers, -1)
        if getattr(config.model_config.multimodal_config, "mm_tensor_ipc", "") == "torch_shm":
            raise StartupError("--mm-tensor-ipc torch_shm needs --workers 1.")
        self._listeners = listeners = bind_engine_zmq_listeners(config, workers)
        executor = Executor.get_class(config)
        # Statistics are always on, as they are the only sign of a step that gives no token.
        with (
            shielding_children(),
            launch_core_engines(config, executor, True, listeners.addresses) as launched,
        ):
            self._manager, self._coordinator = launched.engine_manager, launched.coordinator
        counters = _new_counters(arguments, workers, folder)
        statistics = self._coordinator and self._coordinator.get_stats_publish_address()
        self.sockets = [
            Sockets(
                {
                    "input_address": inputs.address,
                    "input_listener": inputs.socket,
                    "output_address": outputs.address,
                    "output_listener": outputs.socket,
                    "stats_update_address": statistics,
                },
                counters,
            )
            for inputs, outputs in zip(listeners.inputs, listeners.outputs, strict=True)
        ]

    @property
    def is_local(self) -> bool:
        """False if all its ranks are on other nodes, where only the workers notice their end."""
        return self._manager is not None

    def wait_for_death(self) -> None:
        self._manager.monitor_engine_liveness()

    def close(self) -> None:
        for part in (self._manager, self._coordinator):
            if part:
                part.shutdown()
        self._listeners.cleanup()


def _new_counters(arguments: Any, workers: int, folder: Path) -> Path | None:
    if getattr(arguments, "max_num_queued_reqs", None) is None:
        return None
    from vllm.v1.engine.admission_control import SharedAdmissionStats

    (path := folder / "vllm-queue").write_bytes(
        bytes(8 * SharedAdmissionStats.num_counters(workers))
    )
    return path
