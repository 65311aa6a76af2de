"""A worker's process: a whole server, which takes its orders from the supervisor."""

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
from tokenwire_server.app.loading import loader as loading
from tokenwire_server.app.serving.process import Ports, Post
from tokenwire_server.app.serving.serve import Announce, serve_at
from tokenwire_server.app.serving.workers.link import Link, Word
from tokenwire_server.app.serving.workers.peers import Peers
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.checkpoint.views import remove_views
from tokenwire_server.engines.vllm.shared import EngineClientSlot, Sockets
from tokenwire_server.service import ServedModel
from tokenwire_server.startup import StartupError
from tokenwire_server.telemetry.logs import configure_logs


@dataclass(frozen=True)
class Assignment:
    settings: ServeSettings
    engine_flags: list[str]
    announce: Announce
    folder: Path
    index: int
    ports: Ports


def work(assignment: Assignment, pipe: Connection) -> None:
    settings, link = assignment.settings, Link(pipe)
    configure_logs(settings.log_level, settings.log_format == "json")
    post = _WorkersPost(assignment, link)

    def load() -> ServedModel:
        slot = EngineClientSlot(assignment.index, settings.workers, post.sockets.get)
        if assignment.index:  # Every worker would log the same lines.
            logging.disable(logging.WARNING)
        try:
            return loading.load_model(settings, assignment.engine_flags, slot)
        finally:
            logging.disable(logging.NOTSET)

    try:
        serve_at(post, settings, load, assignment.announce)
    except (StartupError, TokenwireError) as error:
        link.send(StartupError(str(error)))
        sys.exit(1)
    finally:
        remove_views()


class _WorkersPost(Post):
    def __init__(self, assignment: Assignment, link: Link) -> None:
        super().__init__(assignment.ports)
        self.workers = self._peers = Peers(
            assignment.folder, assignment.index, assignment.settings.workers
        )
        self.sockets: queue.Queue[Sockets] = queue.Queue()
        self._link = link
        self._goes: asyncio.Queue[Word] = asyncio.Queue()

    @asynccontextmanager
    async def manned(self) -> AsyncIterator[None]:
        tasks = [asyncio.create_task(own) for own in (self._obey(), self._show_life())]
        try:
            async with self._peers.answering():
                yield
        finally:
            for task in tasks:
                task.cancel()

    async def meet(self) -> None:
        self._link.send(Word.HERE)
        await self._goes.get()

    async def _show_life(self) -> None:
        while True:
            self._link.send(Word.ALIVE)
            await asyncio.sleep(1)

    async def _obey(self) -> None:
        while (order := await self._link.receive()) not in (Word.CLOSED, Word.ABANDON):
            if order is Word.GO:
                self._goes.put_nowait(order)
            elif order is Word.STOP:
                self.stop_requests.put_nowait(signal.SIGTERM)
            elif order is Word.ENGINE_DIED:
                self.engine_died.set()
            else:
                self.sockets.put(order)
        remove_views()
        os._exit(0)  # Also if the supervisor was killed: its engine follows it, so no call can end.
