"""The pipe between the supervisor and a worker, and the messages that go through it."""

import asyncio
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any


class Control(Enum):
    """Besides these, a worker sends each ServerPhase that it reaches, or its StartupError.

    The supervisor also sends each worker its Sockets, once the engine has loaded.
    """

    HEARTBEAT = auto()
    PASS_BARRIER = auto()
    """All workers have reached the phase that this one waits at."""
    DRAIN = auto()
    """Act as on a signal: the first starts a drain, and the second cuts it short."""
    EXIT_NOW = auto()
    """The server will not become ready."""
    ENGINE_DIED = auto()
    CLOSED = auto()
    """Never sent. `receive` returns it when the process at the other end is gone."""


class Link:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, message: object) -> None:
        with suppress(OSError):  # `receive` reports that the other end is gone.
            self._pipe.send(message)

    async def receive(self) -> Any:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._pipe.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._pipe.fileno())
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            return Control.CLOSED
