"""uvloop, with a cure for the way that grpc.aio wakes it.

gRPC's poller writes a byte to a socket for each finished operation, and its reader takes one byte
in each pass of the loop. That costs a pass for every streamed message. Worse, the socket is full
after some 270 bytes, and from then on all operations, new calls included, queue behind it.
"""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

_Result = TypeVar("_Result")


def run(main: Coroutine[Any, Any, _Result]) -> _Result:
    with asyncio.Runner(loop_factory=EventLoop) as runner:
        return runner.run(main)


class EventLoop(uvloop.Loop):
    def add_reader(self, fd: Any, callback: Any, *args: Any) -> None:  # type: ignore[override]
        if isinstance(callback, partial) and "PollerCompletionQueue" in repr(callback.func):
            callback = partial(_drain_then, fd, callback)
        super().add_reader(fd, callback, *args)


def _drain_then(wake_ups: socket.socket, handle_events: Callable[..., Any], *args: Any) -> None:
    """Leaves one byte for gRPC's reader, which then handles every event that is waiting."""
    with suppress(BlockingIOError):
        if surplus := len(wake_ups.recv(4096, socket.MSG_PEEK)) - 1:
            wake_ups.recv(surplus)
    handle_events(*args)
