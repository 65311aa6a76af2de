"""uvloop, and the one place that changes how grpc.aio works with it.

gRPC's poller writes a byte to a socket for each finished operation, and its reader takes one byte
in each pass of the loop. That costs a pass for every streamed message. Worse, the socket is full
after some 270 bytes, and from then on all operations, new calls included, queue behind it. So the
reader is wrapped to take all the bytes at once. docs/performance.md has what that saves.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


def run(main: Coroutine[Any, Any, _Result]) -> _Result:
    with asyncio.Runner(loop_factory=EventLoop) as runner:
        return runner.run(main)


def check_grpc_patch() -> None:
    """Call it once a gRPC server or channel exists, which is when gRPC adds its reader."""
    if not getattr(asyncio.get_running_loop(), "has_wrapped_grpc", False):
        log.warning(
            "Many gRPC streams at once will be slow: this grpcio wakes the loop in a new way"
        )


class EventLoop(uvloop.Loop):
    has_wrapped_grpc = False

    def add_reader(self, fd: Any, callback: Any, *args: Any) -> None:  # type: ignore[override]
        is_grpcs = isinstance(callback, partial) and "PollerCompletionQueue" in repr(callback.func)
        if is_grpcs and isinstance(fd, socket.socket):
            callback = partial(_drain_then, fd, callback)
            self.has_wrapped_grpc = True
        super().add_reader(fd, callback, *args)


def _drain_then(wake_ups: socket.socket, handle_events: Callable[..., Any], *args: Any) -> None:
    """Leaves one byte for gRPC's reader, which then handles every event that is waiting."""
    with suppress(BlockingIOError):
        if surplus := len(wake_ups.recv(4096, socket.MSG_PEEK)) - 1:
            wake_ups.recv(surplus)
    handle_events(*args)
