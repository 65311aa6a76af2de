"""Keeps large inputs off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context
from typing import TypeVar

from tokenwire.errors import OverloadedError
from tokenwire.v1.chat_pb2 import ChatRequest
from tokenwire_server.images.base import caller_left

_Result = TypeVar("_Result")

_SMALL = 4 << 10  # Bytes. For less, handing the work to a thread costs as much as doing it.
_ENCODING_TO_RENDERING = 16  # Encoding a byte costs about this many times as much as rendering it.
_HUGE = 256 << 10
_MAX_WAITING_BYTES = 256 << 20


class RecentTexts:
    """Guesses how much of a chat the prompt cache knows, without rendering it."""

    def __init__(self) -> None:
        self._hashes: set[int] = set()

    def size_of_work(self, request: ChatRequest) -> int:
        """The request's size in bytes, with recent texts discounted: they need no encoding."""
        size = request.ByteSize()
        if not _SMALL <= size < _SMALL * _ENCODING_TO_RENDERING or len(request.messages) > 200:
            return size
        if len(self._hashes) > 20_000:
            self._hashes.clear()
        salt, texts = request.cache_salt, [message.content for message in request.messages]
        sizes = {hash((salt, text)): len(text) for text in texts}
        known = sum(sizes[key] for key in self._hashes.intersection(sizes))
        self._hashes.update(sizes)
        return size - known + known // _ENCODING_TO_RENDERING


class TokenizerThreads:
    """Huge inputs take turns on a thread of their own, so they never hold up ordinary ones."""

    def __init__(self) -> None:
        self._ordinary = ThreadPoolExecutor(max(2, min(8, os.cpu_count() or 2)), "tokenize")
        self._huge = ThreadPoolExecutor(1, "tokenize-huge")
        self._images = ThreadPoolExecutor(8, "images")  # Some only wait for their turn to decode.
        self._waiting = {self._ordinary: 0, self._huge: 0, self._images: 0}

    async def run(self, size: int, work: Callable[[], _Result], slow: bool = False) -> _Result:
        """`size` is the input's, in bytes. `slow` work leaves the loop whatever its size."""
        if size < _SMALL and not slow:
            return work()
        return await self._run_on(self._huge if size > _HUGE else self._ordinary, size, work)

    async def run_with_images(
        self, size: int, image_size: int, work: Callable[[], _Result]
    ) -> _Result:
        """A small file can take long to decode, so images have threads of their own.

        `image_size` is the part of `size` that is not text.
        """
        context = Context()
        context.run(caller_left.set, left := threading.Event())
        pool = self._huge if size - image_size > _HUGE else self._images
        try:
            return await self._run_on(pool, size, lambda: context.run(work))
        finally:
            left.set()

    async def _run_on(
        self, pool: ThreadPoolExecutor, size: int, work: Callable[[], _Result]
    ) -> _Result:
        if self._waiting[pool] + size > _MAX_WAITING_BYTES:
            raise OverloadedError("too much input is waiting to be tokenized", retry_after=1)
        self._waiting[pool] += size
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        finally:
            self._waiting[pool] -= size

    def close(self) -> None:
        for pool in self._waiting:
            pool.shutdown(wait=False, cancel_futures=True)
