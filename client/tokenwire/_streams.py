"""Streams of chunks that cancel their call when left, and fold into a reply."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import closing
from typing import Any, Generic, Self, TypeVar

import grpc

from tokenwire._attempts import Attempts
from tokenwire._silence import SilenceLimit
from tokenwire.errors import DeadlineExceededError

Chunk = TypeVar("Chunk")
Reply = TypeVar("Reply")
_NOT_READABLE = "the stream has been read, or was left before its end"


class _BaseStream(Generic[Chunk, Reply]):
    def __init__(
        self, attempts: Attempts, wrap: Callable[[Any], Chunk], fold: Callable[[list[Any]], Reply]
    ) -> None:
        """`wrap` and `fold` take the chunks as proto messages."""
        self._wrap = wrap
        self._attempts = attempts
        self._rpc = attempts.send()
        self._silence = SilenceLimit(attempts.max_silence)
        self._fold = fold
        self._chunks: list[Any] = []
        self._complete = False
        self._begun = False
        self._closed = False

    def close(self) -> None:
        """Cancels the call if it is still running, which stops the generation."""
        self._closed = True
        self._rpc.cancel()

    def _begin_reading(self) -> None:
        if self._begun or self._closed:
            raise RuntimeError(_NOT_READABLE)
        self._begun = True

    def _pause_after(self, failure: grpc.RpcError) -> float:
        return 0 if self._closed else self._attempts.pause_after(failure, bool(self._chunks))

    def _send_again(self) -> None:
        if not self._closed:
            self._rpc = self._attempts.send()

    def _raise_if_silent(self) -> None:
        if self._silence.was_reached and not self._complete:
            raise DeadlineExceededError(
                f"the server has sent nothing for {self._silence.seconds:g} s; to wait longer, "
                "give a timeout, which is then for the whole stream"
            )

    def _folded(self) -> Reply:
        if not self._complete:
            raise RuntimeError(_NOT_READABLE)
        return self._fold(self._chunks)


class Stream(_BaseStream[Chunk, Reply]):
    """Iterate once for the chunks. Leaving the loop or the `with` block cancels the call."""

    def __iter__(self) -> Iterator[Chunk]:
        self._begin_reading()
        with closing(self), (silence := self._silence).checked_on_a_thread(self.close):
            while not (self._complete or self._closed):
                try:
                    silence.waiting_since = time.monotonic()
                    for chunk in self._rpc:
                        silence.waiting_since = None
                        self._chunks.append(chunk)
                        yield self._wrap(chunk)
                        silence.waiting_since = time.monotonic()
                    self._complete = True
                except grpc.RpcError as failure:
                    time.sleep(self._pause_after(failure))
                    self._send_again()
        self._raise_if_silent()

    def reply(self) -> Reply:
        """Returns the whole reply, first waiting for any chunks that are still to come."""
        if not self._complete:
            for _ in self:
                pass
        return self._folded()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_BaseStream[Chunk, Reply]):
    """Iterate once for the chunks. Leaving the loop or the `with` block cancels the call."""

    async def __aiter__(self) -> AsyncIterator[Chunk]:
        self._begin_reading()
        with closing(self), (silence := self._silence).checked_on_the_event_loop(self.close):
            try:
                while not (self._complete or self._closed):
                    try:
                        silence.waiting_since = time.monotonic()
                        async for chunk in self._rpc:
                            silence.waiting_since = None
                            self._chunks.append(chunk)
                            yield self._wrap(chunk)
                            silence.waiting_since = time.monotonic()
                        self._complete = True
                    except grpc.RpcError as failure:
                        await asyncio.sleep(self._pause_after(failure))
                        self._send_again()
            except asyncio.CancelledError:  # Also how grpc.aio reports our own `close`.
                if not self._closed or ((task := asyncio.current_task()) and task.cancelling()):
                    raise
        self._raise_if_silent()

    async def reply(self) -> Reply:
        """Returns the whole reply, first waiting for any chunks that are still to come."""
        if not self._complete:
            async for _ in self:
                pass
        return self._folded()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
