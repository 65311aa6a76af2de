"""One stream to each worker of each replica, and the choice of a stream for each call.

gRPC and proxies balance streams, not the calls in them. So the pool opens streams until they stop
reaching new workers, keeps one for each, and spreads the calls itself. It searches again from time
to time, for as long as it gets calls.
"""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

import grpc

from tokenwire.wire.multiplex.call import SharedCall, failure
from tokenwire.wire.multiplex.stream import CLOSED, Rpc, Stream

# Seconds between searches. They start short, as a new channel connects to its replicas one by one.
_FIRST_INTERVAL, _LONGEST_INTERVAL = 0.05, 5.0
# Seconds. Streams are replaced, so that they follow DNS and a server's --max-connection-age.
_REPLACED_AFTER, _RETIRED_AFTER = 20.0, 30.0
_LONGEST_SEARCH = 0.05  # Seconds that calls wait for more streams, once there is one.
_LONGEST_OPENING = 600.0


class StreamPool:
    def __init__(self, open_rpc: Callable[[], Rpc], on_empty: Callable[[], object]) -> None:
        self._open_rpc = open_rpc
        self._on_empty = on_empty
        self._by_worker: dict[str, Stream] = {}
        self._waiting: dict[SharedCall, None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._turn = 0
        self._interval = _FIRST_INTERVAL
        self._next_search = 0.0
        self._is_searching = False

    def send(self, call: SharedCall) -> None:
        streams = self._streams()
        if streams and not self._waiting:
            self._place(call, streams)
        else:
            self._waiting[call] = None
            call.withdraw = self._waiting.pop
        if not self._is_searching and (not streams or time.monotonic() >= self._next_search):
            self._is_searching = True
            self._spawn(self._search())

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._fail_waiting(failure(*CLOSED))

    def _streams(self) -> list[Stream]:
        return [stream for stream in self._by_worker.values() if stream.takes_calls]

    def _place(self, call: SharedCall, streams: list[Stream]) -> None:
        """The stream with the fewest calls gets it, and equal ones take turns."""
        self._turn = turn = (self._turn + 1) % len(streams)
        min(streams[turn:] + streams[:turn], key=lambda stream: len(stream.calls)).add(call)

    async def _search(self) -> None:
        error: BaseException = failure(*CLOSED)
        known = len(self._streams())
        try:
            while True:
                count = len(self._streams()) + 2
                outcomes = await self._open_several(count)
                error = next(filter(None, outcomes), _no_stream())
                if len(self._streams()) < 2 * count - 2:  # One has reached a known worker.
                    break
        finally:
            self._is_searching = False
            if len(self._streams()) == known:
                self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
            else:
                self._interval = _FIRST_INTERVAL
            self._next_search = time.monotonic() + self._interval
            self._place_waiting()
            self._fail_waiting(error)

    async def _open_several(self, count: int) -> list[BaseException | None]:
        """Returns each one's error. One server that is slow to answer does not hold up the rest."""
        loop = asyncio.get_running_loop()
        outcomes: list[asyncio.Future[BaseException | None]] = []
        for _ in range(count):
            outcomes.append(loop.create_future())
            self._spawn(self._open_and_run(outcomes[-1].set_result))
        pending = set(outcomes)
        while pending:
            if not self._streams():
                _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                continue
            _, pending = await asyncio.wait(pending, timeout=_LONGEST_SEARCH)
            if self._streams():  # The only one may have retired meanwhile.
                break
        return [outcome.result() for outcome in outcomes if outcome.done()]

    async def _open_and_run(self, report: Callable[[BaseException | None], None]) -> None:
        rpc = None
        try:
            rpc = self._open_rpc()
            async with asyncio.timeout(_LONGEST_OPENING):
                first = await rpc.read()
            if first is grpc.aio.EOF:
                raise _no_stream()
        except (Exception, asyncio.CancelledError) as error:
            if rpc:
                rpc.cancel()
            if isinstance(error, TimeoutError | asyncio.CancelledError):
                report(_no_stream() if isinstance(error, TimeoutError) else failure(*CLOSED))
            else:
                report(error)
            return
        stream = Stream(rpc, self.send)
        self._adopt(first.worker_id, stream)
        if first.is_closing:
            stream.retire()
        report(None)
        timer = asyncio.get_running_loop().call_later(_RETIRED_AFTER, stream.retire)
        try:
            await stream.run()
        finally:
            timer.cancel()
            if self._by_worker.get(first.worker_id) is stream:
                del self._by_worker[first.worker_id]

    def _adopt(self, worker_id: str, stream: Stream) -> None:
        old = self._by_worker.get(worker_id)
        if old and old.takes_calls and stream.opened_at - old.opened_at < _REPLACED_AFTER:
            stream.retire()
            return
        if old:
            old.retire()
        self._by_worker[worker_id] = stream

    def _place_waiting(self) -> None:
        if streams := self._streams():
            for call in self._waiting:
                self._place(call, streams)
            self._waiting.clear()

    def _fail_waiting(self, error: BaseException) -> None:
        for call in self._waiting:
            call.end(error)
        self._waiting.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not self._tasks:
            self._on_empty()


def _no_stream() -> grpc.RpcError:
    return failure(grpc.StatusCode.UNAVAILABLE, "no server has opened a shared stream")
