"""Lets the blocking client use code that is written for asyncio, on a thread of its own.

The channels stay blocking ones: grpc.aio is not safe in an event loop beside the program's own.
"""

import asyncio
import queue
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, Self

import grpc

from tokenwire.v1.chat_pb2 import ChatManyRequest


class LoopThread:
    def __init__(self, at_end: Callable[[], None]) -> None:
        """Leaving the `with` block calls `at_end` on the loop, and cancels every task."""
        self._loop = asyncio.new_event_loop()
        self._at_end = at_end
        self._has_ended = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def __enter__(self) -> Self:
        threading.Thread(target=self._run, name="tokenwire", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._has_ended.set)

    def start(self, work: Callable[..., Coroutine[Any, Any, None]], *arguments: object) -> None:
        self._loop.call_soon_threadsafe(self._spawn, work, arguments)

    def _spawn(self, work: Callable[..., Coroutine[Any, Any, None]], arguments: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work(*arguments)))
        task.add_done_callback(self._tasks.discard)

    def _run(self) -> None:
        async def until_ended() -> None:
            await self._has_ended.wait()
            for task in self._tasks:
                task.cancel()
            self._at_end()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_ended())


class AwaitableStream:
    """A blocking call to ChatMany, with the methods that grpc.aio's would have."""

    def __init__(self, method: Any, metadata: Any) -> None:
        self._requests = queue.SimpleQueue[ChatManyRequest | None]()
        self._responses = asyncio.Queue[Any]()
        self._rpc = method(iter(self._requests.get, None), metadata=metadata)
        put = _from_any_thread(self._responses.put_nowait)
        threading.Thread(target=self._read_all, args=[put], daemon=True).start()

    async def read(self) -> Any:
        if isinstance(response := await self._responses.get(), grpc.RpcError):
            raise response
        return response

    async def write(self, request: ChatManyRequest) -> None:
        self._requests.put(request)

    async def done_writing(self) -> None:
        self._requests.put(None)

    def cancel(self) -> None:
        self._rpc.cancel()
        self._requests.put(None)

    def _read_all(self, put: Callable[[Any], None]) -> None:
        try:
            for response in self._rpc:
                put(response)
            put(grpc.aio.EOF)
        except grpc.RpcError as error:
            put(error)


async def result_of(future: Any) -> Any:
    """Awaits a blocking channel's unary call."""
    is_done = asyncio.Event()
    future.add_done_callback(_from_any_thread(lambda _: is_done.set()))
    try:
        await is_done.wait()
    finally:
        future.cancel()
    return future.result()


def _from_any_thread(callback: Callable[[Any], None]) -> Callable[[Any], None]:
    loop = asyncio.get_running_loop()

    def call(value: Any) -> None:
        with suppress(RuntimeError):  # The loop has ended, and nobody waits any more.
            loop.call_soon_threadsafe(callback, value)

    return call
