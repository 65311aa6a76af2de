"""What differs between a process that is the whole server and one that is a worker."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import Enum, auto

from tokenwire_server.app.serving import network
from tokenwire_server.intake.workers import SINGLE_WORKER


class ServerPhase(Enum):
    """The points, in order, at which each worker waits until all have got there."""

    MODEL_ATTACHED = auto()
    """The leader can now load adapters into every worker."""
    ADAPTERS_LOADED = auto()
    """A call that names an adapter will find it, so workers may turn ready."""
    READY = auto()
    """Every worker takes calls, so the server may be announced."""
    DRAINED = auto()
    """No worker needs another one any more, as it does to add up metrics."""


class ProcessRole:
    """The role of a process that is the whole server. `workers.worker` has that of a worker."""

    workers = SINGLE_WORKER

    def __init__(self) -> None:
        self.stop_requests: asyncio.Queue[int] = asyncio.Queue()
        self.engine_died = asyncio.Event()

    @property
    def is_leader(self) -> bool:
        return self.workers.index == 0

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Inside this block, `stop_requests` and `engine_died` are kept up to date."""
        self.stop_requests = network.stop_requested()
        yield

    async def barrier(self, phase: ServerPhase) -> None:
        """Returns once every worker has reached the phase."""
