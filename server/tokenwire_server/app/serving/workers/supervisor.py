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
from tokenwire_server.app.serving.process import Ports
from tokenwire_server.app.serving.serve import Announce
from tokenwire_server.app.serving.workers.link import Link, Word
from tokenwire_server.app.serving.workers.peers import Counts
from tokenwire_server.app.serving.workers.worker import Assignment, work
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.engines.vllm.shared import SharedEngine
from tokenwire_server.gateway.responses.store import CANNOT_BE_SHARED
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.exposition import SHARED_FILES

log = logging.getLogger(__name__)

_MEETINGS_UNTIL_READY = 3
_LEAST_PATIENCE = 10  # Seconds. A worker shows life once a second, and a busy machine delays that.


def supervise(settings: ServeSettings, engine_flags: list[str], announce: Announce) -> None:
    network.raise_open_file_limit()
    if settings.response_store == "memory":
        log.warning("Responses are not stored: %s", CANNOT_BE_SHARED)
    with tempfile.TemporaryDirectory(prefix="tokenwire-") as folder, ExitStack() as stack:
        # Taking the ports alone first proves that no other server shares them.
        trial = Ports.take(settings)
        places = [(own.getsockname(), own.family) for own in (trial.http, trial.grpc)]
        trial.http.close()
        trial.grpc.close()
        for place in places:  # This keeps a port that was picked for 0 until the workers listen.
            stack.enter_context(network.shareable(*place))
        supervisor = _Supervisor(settings, engine_flags, Path(folder))
        for index in range(settings.workers):
            with network.shareable(*places[0]) as http, network.shareable(*places[1]) as grpc:
                ports = Ports(http, grpc)
                supervisor.hire(
                    Assignment(settings, engine_flags, announce, Path(folder), index, ports)
                )
        was_loading = asyncio.run(supervisor.run())
    if was_loading:
        abandon_loading()


class _Worker:
    def __init__(self, assignment: Assignment) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        self.index = assignment.index
        self.link = Link(ours)
        self.process = context.Process(target=work, args=(assignment, theirs))
        self.is_waiting = False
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
        self._counts = Counts(folder, settings.workers)
        self._workers: list[_Worker] = []
        self._engine: SharedEngine | None = None
        self._meetings = 0
        self._is_stopping = False
        self._failure: Exception | None = None
        (metrics := folder / "metrics").mkdir()
        os.environ[SHARED_FILES] = str(metrics)

    def hire(self, assignment: Assignment) -> None:
        self._workers.append(_Worker(assignment))

    async def run(self) -> bool:
        """Returns once no worker is left, and says whether the engine was still loading."""
        signals = asyncio.create_task(self._pass_on(network.stop_requested()))
        loading = in_background(self._start_engine)
        watching = asyncio.create_task(self._watch_engine(loading))
        await asyncio.gather(*map(self._follow, list(self._workers)))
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
        return setup.shared_engine(settings.workers, self._folder)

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
                self._stop(Word.ENGINE_DIED)
                self._fail(StartupError("The engine has died; the log above may say why."))

    async def _pass_on(self, signals: asyncio.Queue[int]) -> None:
        await signals.get()
        if not self._is_stopping:  # To a worker that already drains, it would be a second signal.
            self._stop(Word.STOP)
        while await signals.get():
            self._stop(Word.STOP)

    async def _follow(self, worker: _Worker) -> None:
        while (news := await self._next_from(worker)) is not Word.CLOSED:
            if news is Word.HERE:
                worker.is_waiting = True
                self._let_go_if_all_wait()
            elif isinstance(news, StartupError):
                self._fail(news)
        self._workers.remove(worker)
        for row in self._counts.rows.values():
            row[worker.index] = 0
        await asyncio.to_thread(worker.process.join, 5)
        worker.process.kill()
        if (status := worker.process.exitcode) or not self._is_stopping:
            self._fail(StartupError(f"Worker {worker.index} ended with exit status {status}."))
        self._let_go_if_all_wait()

    async def _next_from(self, worker: _Worker) -> object:
        """Until the server is ready, an import may keep a worker silent for any time."""
        patience = max(self._settings.stall_timeout, _LEAST_PATIENCE)
        while True:
            was_ready = self._is_ready
            try:
                return await asyncio.wait_for(worker.link.receive(), patience if was_ready else 1)
            except TimeoutError:
                if was_ready:
                    self._fail(StartupError(f"Worker {worker.index} hung for {patience:g} s."))
                    worker.process.kill()
                    return Word.CLOSED

    @property
    def _is_ready(self) -> bool:
        return self._meetings >= _MEETINGS_UNTIL_READY

    def _let_go_if_all_wait(self) -> None:
        if all(worker.is_waiting for worker in self._workers):
            self._meetings += 1
            for worker in self._workers:
                worker.is_waiting = False
            self._tell_all(Word.GO)

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = error
            if self._is_ready:
                log.error("%s The server is shutting down.", error)
        if not self._is_stopping:
            self._stop(Word.STOP)

    def _stop(self, order: Word) -> None:
        self._is_stopping = True
        self._tell_all(order if self._is_ready else Word.ABANDON)

    def _tell_all(self, word: Word) -> None:
        for worker in self._workers:
            worker.link.send(word)
