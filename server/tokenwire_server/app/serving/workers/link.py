"""The pipe between the supervisor and a worker, and the words that they say through it."""

import asyncio
from contextlib import suppress
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any


class Word(Enum):
    """Besides these, a worker may send a StartupError, and the supervisor the engine's sockets."""

    ALIVE = auto()
    HERE = auto()
    """The worker waits for the others, and for GO."""
    GO = auto()
    STOP = auto()
    """Drain, as after a signal."""
    ABANDON = auto()
    """Exit at once, as the server will not become ready."""
    ENGINE_DIED = auto()
    CLOSED = auto()
    """Not sent: the process at the other end is gone."""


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
            return Word.CLOSED
