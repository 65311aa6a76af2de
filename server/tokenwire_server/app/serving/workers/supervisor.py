"""The process that starts the engine and the workers, and takes no calls itself.

vLLM cannot connect a new front end to a running engine, so a worker that is lost is not replaced.
The others finish their calls, and the server ends with an error for its manager to restart it.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import tempfile
from contextlib import ExitStack
from multiprocessing import resource_tracker
from pathlib import Path

from tokenwire_server.app.loading import checks
from tokenwire_server.app.loading.engines import choose_engine
from tokenwire_server.app.loading.sources import find_sources
from tokenwire_server.app.loading.vllm_setup import VllmSetup, read_engine_flags
from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.background import abandon_loading, end_children, in_background
from tokenwire_server.app.serving.ports import Ports
from tokenwire_server.app.serving.process import ServerPhase
from tokenwire_server.app.serving.serve import Announce
from tokenwire_server.app.serving.workers.link import Control, Link
from tokenwire_server.app.serving.workers.peers import Counts
from tokenwire_server.app.serving.workers.worker import WorkerConfig, run_worker
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.engines.vllm.launch.shared import SharedEngine
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.exposition import SHARED_FILES

log = logging.getLogger(__name__)

_MIN_HEARTBEAT_TIMEOUT = 10  # Seconds. A worker sends one a second, but a busy machine delays it.


def supervise(settings: ServeSettings, engine_flags: list[str], announce: Announce) -> None:
    network.raise_open_file_limit()
    with tempfile.TemporaryDirectory(prefix="tokenwire-") as folder, ExitStack() as stack:
        # Taking the ports alone first proves that no other server shares them.
        trial = Ports.take(settings)
        addresses = [(port.getsockname(), port.family) for port in (trial.http, trial.grpc)]
        trial.http.close()
        trial.grpc.close()
        for address in addresses:  # Reserves a port that was picked for 0 until the workers listen.
            stack.enter_context(network.shared_socket(*address))
        supervisor = _Supervisor(settings, engine_flags, Path(folder))
        for index in range(settings.worker_count):
            with (
                network.shared_socket(*addresses[0]) as http,
                network.shared_socket(*addresses[1]) as grpc,
            ):
                ports = Ports(http, grpc)
                supervisor.start_worker(
                    WorkerConfig(settings, engine_flags, announce, Path(folder), index, ports)
                )
        was_loading = asyncio.run(supervisor.run())
    if was_loading:
        abandon_loading()


class _Worker:
    def __init__(self, config: WorkerConfig) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.index = config.index
        self.link = Link(ours)
        self.process = context.Process(target=run_worker, args=(config, theirs))
        self.waiting_at: ServerPhase | None = None
        # Ctrl-C reaches every process. A worker keeps these blocked, and is told through its pipe.
        resource_tracker.ensure_running()  # Starting it later would unblock them.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        try:
            self.process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        theirs.close()


class _Supervisor:
    def __init__(self, settings: ServeSettings, engine_flags: list[str], folder: Path) -> None:
        self._settings = settings
        self._engine_flags = engine_flags
        self._folder = folder
        self._counts = Counts(folder, settings.worker_count)
        self._workers: list[_Worker] = []
        self._engine: SharedEngine | None = None
        self._is_ready = False
        self._is_stopping = False
        self._failure: Exception | None = None
        (metrics := folder / "metrics").mkdir()
        os.environ[SHARED_FILES] = str(metrics)

    def start_worker(self, config: WorkerConfig) -> None:
        self._workers.append(_Worker(config))

    async def run(self) -> bool:
        """Returns once no worker is left, and says whether the engine was still loading."""
        signals = asyncio.create_task(self._forward_signals(network.stop_requested()))
        loading = in_background(self._start_engine)
        watching = asyncio.create_task(self._watch_engine(loading))
        await asyncio.gather(*map(self._watch_worker, list(self._workers)))
        was_loading = not loading.done()
        signals.cancel()
        watching.cancel()
        if self._engine:
            self._engine.close()
        if self._failure:
            end_children()
            raise self._failure
        return was_loading

    def _start_engine(self) -> SharedEngine | None:
        settings, flags = self._settings, self._engine_flags
        kind, _ = choose_engine(settings.engine, bool(flags or settings.lora))
        if not kind.load:
            return None
        if not kind.uses_vllm:
            raise StartupError(f"--workers is for vLLM: the {kind.name} engine cannot be shared.")
        sources = find_sources(settings, checks.named_backend(settings), weights=True)
        setup = VllmSetup(settings, sources, read_engine_flags(flags))
        return setup.shared_engine(settings.worker_count, self._folder)

    async def _watch_engine(self, loading: asyncio.Future[SharedEngine | None]) -> None:
        try:
            self._engine = engine = await loading
        except Exception as error:
            self._fail(error)
            return
        if engine:
            for worker in self._workers:
                worker.link.send(engine.sockets[worker.index])
            if engine.is_local:
                await in_background(engine.wait_for_death)
                self._stop(Control.ENGINE_DIED)
                self._fail(StartupError("The engine has died; the log above may say why."))

    async def _forward_signals(self, signals: asyncio.Queue[int]) -> None:
        await signals.get()
        if not self._is_stopping:  # To a worker that already drains, it would be a second signal.
            self._stop(Control.DRAIN)
        while await signals.get():
            self._stop(Control.DRAIN)

    async def _watch_worker(self, worker: _Worker) -> None:
        while (message := await self._next_message(worker)) is not Control.CLOSED:
            if isinstance(message, ServerPhase):
                worker.waiting_at = message
                self._release_barrier_if_all_wait()
            elif isinstance(message, StartupError):
                self._fail(message)
        self._workers.remove(worker)
        for row in self._counts.rows.values():
            row[worker.index] = 0
        await asyncio.to_thread(worker.process.join, 5)
        worker.process.kill()
        if (status := worker.process.exitcode) or not self._is_stopping:
            self._fail(StartupError(f"Worker {worker.index} ended with exit status {status}."))
        self._release_barrier_if_all_wait()

    async def _next_message(self, worker: _Worker) -> object:
        """Heartbeats are due only once the server is ready: an import can delay one for long."""
        timeout = max(self._settings.stall_timeout, _MIN_HEARTBEAT_TIMEOUT)
        while True:
            was_ready = self._is_ready
            try:
                return await asyncio.wait_for(worker.link.receive(), timeout if was_ready else 1)
            except TimeoutError:
                if was_ready:
                    self._fail(StartupError(f"Worker {worker.index} hung for {timeout:g} s."))
                    worker.process.kill()
                    return Control.CLOSED

    def _release_barrier_if_all_wait(self) -> None:
        if all(worker.waiting_at for worker in self._workers):
            for worker in self._workers:
                self._is_ready |= worker.waiting_at is ServerPhase.READY
                worker.waiting_at = None
            self._send_to_all(Control.PASS_BARRIER)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = error
            if self._is_ready:
                log.error("%s The server is shutting down.", error)
        if not self._is_stopping:
            self._stop(Control.DRAIN)

    def _stop(self, message: Control) -> None:
        self._is_stopping = True
        self._send_to_all(message if self._is_ready else Control.EXIT_NOW)

    def _send_to_all(self, message: Control) -> None:
        for worker in self._workers:
            worker.link.send(message)
