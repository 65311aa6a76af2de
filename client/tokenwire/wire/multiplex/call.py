"""A call on a shared stream, which is awaited, read and cancelled like one of grpc.aio."""

import asyncio
from collections import deque
from collections.abc import Callable, Generator
from copy import copy
from typing import Any, Self

import grpc

from tokenwire.v1.chat_pb2 import ChatCall, ChatChunk, ChatEvent, ChatResponse
from tokenwire.wire.status import as_rpc_error


def failure(code: grpc.StatusCode, details: str) -> grpc.RpcError:
    return grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(), details)


class SharedCall:
    def __init__(self, message: ChatCall) -> None:
        self.message = message
        self.size = message.ByteSize()
        self.withdraw: Callable[[SharedCall], object] | None = None
        """Set by whoever has the call at the moment, to hear that it is no longer wanted."""
        self._unread: deque[ChatChunk] = deque()
        self.on_chunk: Callable[[ChatChunk], bool] | None = None
        """If set, it takes each chunk at once, and says if that is news. It must not raise."""
        self.has_ended = False
        self._response = ChatResponse()
        self._error: BaseException | None = None
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        if message.HasField("timeout"):  # The server may never get the call, or may hang.
            self._timer = self._loop.call_later(message.timeout, self._expire)

    def cancel(self) -> None:
        self._give_up(asyncio.CancelledError())
        if self._unread:  # It may have ended well, but its reader will not get all of it.
            self._unread.clear()
            self._error = asyncio.CancelledError()

    def receive(self, event: ChatEvent) -> None:
        """It copies its part, which would otherwise keep the whole shared message in memory."""
        kind = event.WhichOneof("kind")
        if kind == "chunk":
            (chunk := ChatChunk()).CopyFrom(event.chunk)
            if not self.on_chunk:
                self._unread.append(chunk)
                self._wake()
            elif self.on_chunk(chunk):
                self._wake()
        elif kind == "response":
            self._response.CopyFrom(event.response)
        if event.is_last:
            self.end(as_rpc_error(event.error, event.request_id) if kind == "error" else None)

    def end(self, error: BaseException | None) -> None:
        if not self.has_ended:
            self.has_ended, self._error, self.withdraw = True, error, None
            if self._timer:
                self._timer.cancel()
            self._wake()

    def __await__(self) -> Generator[Any, None, ChatResponse]:
        return self._whole().__await__()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> ChatChunk:
        while not (self._unread or self.has_ended):
            await self.until_news()
        if self._unread:
            return self._unread.popleft()
        raise _copy_of(self._error) if self._error else StopAsyncIteration

    async def _whole(self) -> ChatResponse:
        while not self.has_ended:
            await self.until_news()
        if self._error:
            raise _copy_of(self._error)
        return self._response

    async def until_news(self) -> None:
        self._news = self._loop.create_future()
        try:
            await self._news
        except asyncio.CancelledError:
            self.cancel()
            raise

    def _wake(self) -> None:
        if self._news and not self._news.done():
            self._news.set_result(None)

    def _expire(self) -> None:
        self._give_up(failure(grpc.StatusCode.DEADLINE_EXCEEDED, "Deadline Exceeded"))

    def _give_up(self, error: BaseException) -> None:
        if self.withdraw:
            self.withdraw(self)
        self.end(error)


def _copy_of(error: BaseException) -> BaseException:
    """If a call raised the error that it keeps, the traceback would tie its request in a cycle."""
    if not isinstance(error, grpc.RpcError):
        return copy(error)
    trailers: Any = error.trailing_metadata()
    return grpc.aio.AioRpcError(error.code(), grpc.aio.Metadata(), trailers, error.details())
