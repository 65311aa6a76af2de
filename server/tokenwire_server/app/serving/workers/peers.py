"""How workers reach each other: through a mapped file and Unix sockets, in a private folder."""

import asyncio
import mmap
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from tokenwire.errors import TokenwireError, UnavailableError
from tokenwire_server.intake.workers import Arguments, Count, Result, SharedCount, WorkerGroup

_SERVICE, _METHOD = "Peer", "Call"
_OPTIONS = [("grpc.max_receive_message_length", -1)]
_GONE = object()  # The result from a worker that has ended.


class Counts:
    """A table in shared memory, with a row for each count and a column for each worker."""

    def __init__(self, folder: Path, workers: int) -> None:
        with (folder / "counts").open("a+b") as file:
            file.truncate(8 * len(Count) * workers)
            cells = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.rows: dict[Count, Any] = {
            count: cells[row * workers : (row + 1) * workers] for row, count in enumerate(Count)
        }


class Peers(WorkerGroup):
    """Messages are pickled. That is safe, because only the server's user can enter the folder."""

    def __init__(self, folder: Path, index: int, size: int) -> None:
        self.index, self.size = index, size
        self._addresses = [f"unix:{folder}/{worker}" for worker in range(size)]
        self._counts = Counts(folder, size)
        self._parts: dict[str, object] = {}
        self._channels: dict[int, grpc.aio.Channel] = {}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Inside this block, this worker answers the calls of the others."""
        method: Any = grpc.unary_unary_rpc_method_handler(self._answer, pickle.loads, pickle.dumps)
        handler = grpc.method_handlers_generic_handler(_SERVICE, {_METHOD: method})
        server = grpc.aio.server(handlers=[handler], options=_OPTIONS)
        server.add_insecure_port(self._addresses[self.index])
        await server.start()
        try:
            yield
        finally:
            await server.stop(0)
            for channel in self._channels.values():
                await channel.close()

    def shared_count(self, count: Count) -> SharedCount:
        return SharedCount(self._counts.rows[count], self.index)

    def join(self, part: object) -> None:
        self._parts[type(part).__name__] = part

    async def everywhere(
        self,
        method: Callable[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        local = await method(*args, **kwargs)
        others = (index for index in range(self.size) if index != self.index)
        results = await asyncio.gather(*(self._ask(i, method, args, kwargs) for i in others))
        return [local, *(result for result in results if result is not _GONE)]

    async def at_leader(
        self,
        method: Callable[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        if self.index == 0:
            return await method(*args, **kwargs)
        result: Result = await self._ask(0, method, args, kwargs)
        if result is _GONE:
            raise UnavailableError("the server's first worker has ended")
        return result

    async def _ask(self, index: int, method: Any, args: Any, kwargs: Any) -> Any:
        if index not in self._channels:
            self._channels[index] = grpc.aio.insecure_channel(self._addresses[index], _OPTIONS)
        call = self._channels[index].unary_unary(
            f"/{_SERVICE}/{_METHOD}", pickle.dumps, pickle.loads
        )
        try:
            (result,) = await call((type(method.__self__).__name__, method.__name__, args, kwargs))
        except grpc.RpcError as failure:
            if failure.code() is grpc.StatusCode.UNAVAILABLE:
                return _GONE
            raise
        if isinstance(result, TokenwireError):
            raise result
        return result

    async def _answer(self, message: Any, _: object) -> tuple[Any]:
        """The result is wrapped in a tuple, because gRPC cannot send None as a reply."""
        part, method, args, kwargs = message
        try:
            return (await getattr(self._parts[part], method)(*args, **kwargs),)
        except TokenwireError as error:
            return (error,)
