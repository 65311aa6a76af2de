"""A worker's process: a whole server, which the supervisor controls through a pipe."""

import asyncio
import logging
import os
import queue
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path

from tokenwire.errors import TokenwireError
from tokenwire_server.app.garbage import collect_rarely
from tokenwire_server.app.loading import loader
from tokenwire_server.app.serving.ports import Ports
from tokenwire_server.app.serving.process import ProcessRole, ServerPhase
from tokenwire_server.app.serving.serve import Announce, serve
from tokenwire_server.app.serving.workers.link import Control, Link
from tokenwire_server.app.serving.workers.peers import Peers
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint.views import remove_views
from tokenwire_server.engines.vllm.launch.shared import EngineClientSlot, Sockets
from tokenwire_server.rpc import loop
from tokenwire_server.service import ServedModel
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.logs import configure_logs


@dataclass(frozen=True)
class WorkerConfig:
    settings: ServeSettings
    engine_flags: list[str]
    announce: Announce
    folder: Path
    index: int
    ports: Ports


def run_worker(config: WorkerConfig, pipe: Connection) -> None:
    collect_rarely()
    settings, link = config.settings, Link(pipe)
    configure_logs(settings.log_level, settings.log_format == "json")
    role = _WorkerRole(config, link)

    def load() -> ServedModel:
        slot = EngineClientSlot(config.index, settings.worker_count, role.sockets.get)
        if config.index:  # Every worker would log the same lines.
            logging.disable(logging.WARNING)
        try:
            return loader.load_model(settings, config.engine_flags, slot)
        finally:
            logging.disable(logging.NOTSET)

    try:
        loop.run(serve(settings, role, config.ports, load, config.announce))
    except (StartupError, TokenwireError) as error:
        link.send(StartupError(str(error)))
        sys.exit(1)
    finally:
        remove_views()


class _WorkerRole(ProcessRole):
    def __init__(self, config: WorkerConfig, link: Link) -> None:
        super().__init__()
        self.workers = self._peers = Peers(
            config.folder, config.index, config.settings.worker_count
        )
        self.sockets: queue.Queue[Sockets] = queue.Queue()
        self._link = link
        self._barriers_passed: asyncio.Queue[Control] = asyncio.Queue()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(self._receive()), asyncio.create_task(self._send_heartbeats())]
        try:
            async with self._peers.serving():
                yield
        finally:
            for task in tasks:
                task.cancel()

    async def barrier(self, phase: ServerPhase) -> None:
        self._link.send(phase)
        await self._barriers_passed.get()

    async def _send_heartbeats(self) -> None:
        while True:
            self._link.send(Control.HEARTBEAT)
            await asyncio.sleep(1)

    async def _receive(self) -> None:
        while (message := await self._link.receive()) not in (Control.CLOSED, Control.EXIT_NOW):
            if message is Control.PASS_BARRIER:
                self._barriers_passed.put_nowait(message)
            elif message is Control.DRAIN:
                self.stop_requests.put_nowait(signal.SIGTERM)
            elif message is Control.ENGINE_DIED:
                self.engine_died.set()
            else:
                self.sockets.put(message)
        # If the supervisor was killed, its engine ends too, so no open call could finish.
        remove_views()
        os._exit(0)
