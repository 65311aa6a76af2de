"""One ChatMany stream: reads its calls, and starts them as the server has room.

Calls that may wait are held here, unparsed, so that a batch never fills the queue that all callers
share. A cancellation comes in line behind the calls that were sent before it, so reading goes on
while calls are held, up to a limit.
"""

import asyncio
from collections import OrderedDict
from typing import Any

import grpc

from tokenwire.errors import InvalidRequestError, TokenwireError, UnavailableError
from tokenwire.wire.status import to_call_error
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.memory import costs
from tokenwire_server.rpc.chat_many.call import Call
from tokenwire_server.rpc.chat_many.reading import split
from tokenwire_server.rpc.chat_many.writing import EventWriter
from tokenwire_server.service import Service, State

READ_AHEAD_BYTES = 32 << 20
_READ_AHEAD_SHARE = 8  # One stream holds at most this part of the memory budget.
# A first token needs several passes of the loop to get from the engine to the caller. With more
# calls in a pass, it would wait for most of a burst to start.
_CALLS_IN_A_PASS = 4
_CALLS_AT_HAND = 64  # So many wait in the shared queue, to take a place as soon as it is free.
_LOOK_SECONDS = 0.05  # Nothing tells a stream that other callers have freed memory.
_REPEATED_ID = to_call_error(
    InvalidRequestError("is that of a call that is still open, which goes on", field="id")
)


async def serve_many(service: Service, context: Any, caller: Caller) -> None:
    with service.receiving("ChatMany", caller, needs_admin_key=False):
        caller.memory.request.raise_now(costs.CALL)
        if not service.lifecycle.takes_calls:
            raise UnavailableError(service.lifecycle.state.value)
    await _Stream(service, caller).serve(context)


class _Stream:
    def __init__(self, service: Service, caller: Caller) -> None:
        self._service = service
        self._caller = caller
        self._writer = EventWriter()
        self._open: dict[int, Call] = {}
        self._held: OrderedDict[int, Call] = OrderedDict()
        self._held_bytes = 0
        self._read_ahead = min(READ_AHEAD_BYTES, service.budget.capacity // _READ_AHEAD_SHARE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._next_start: asyncio.Handle | None = None
        self._has_read_all = False
        self._loop = asyncio.get_running_loop()

    async def serve(self, context: Any) -> None:
        self._writer.next_message().worker_id = self._service.worker_id
        watching = asyncio.create_task(self._watch_readiness())
        reading = asyncio.create_task(self._read_all(context))
        try:
            await self._writer.send_all(context.write)
            await reading
        finally:
            for task in (watching, reading):
                task.cancel()
            self._cancel_all()
            self._writer.discard()
            del reading  # Otherwise its error's traceback would keep this stream in a cycle.

    async def _read_all(self, context: Any) -> None:
        """A message that cannot be split ends the reading. The open calls still finish."""
        try:
            while (data := await context.read()) is not grpc.aio.EOF:
                message = await split(data)
                for count, sent in enumerate(message.calls, 1):
                    self._accept(sent)
                    if not count % _CALLS_IN_A_PASS:
                        await asyncio.sleep(0)
                for call_id in set(message.cancel) & self._open.keys():
                    self._open[call_id].cancel()
                data = message = sent = None  # An idle stream keeps no message.
                while not self._may_read_more():  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._has_read_all = True
            if not self._open:
                self._writer.finish()

    def _may_read_more(self) -> bool:
        """Also reserves the memory of the held calls."""
        try:
            self._caller.memory.request.raise_now(costs.CALL + self._held_bytes)
        except TokenwireError:
            return False
        return max(self._held_bytes, self._writer.size) < self._read_ahead

    def _accept(self, sent: Any) -> None:
        if sent.id in self._open:
            self._writer.add(sent.id, _REPEATED_ID.ByteSize()).error.CopyFrom(_REPEATED_ID)
            return
        call = Call(sent, self._caller, self._service, self._writer, self._forget)
        self._open[call.id] = call
        if sent.HasField("timeout"):
            call.limit_to(sent.timeout)
            if call.id not in self._open:
                return
        if not (call.waits_when_full and self._service.lifecycle.takes_calls) or (
            not self._held and self._has_room(starting=1)
        ):
            self._start(call)
        else:
            self._held[call.id] = call
            self._note_held(call, 1)
            self._start_held_soon()

    def _has_room(self, starting: int = 0) -> bool:
        """`starting` of the open calls are neither held nor running yet."""
        running, service = len(self._open) - len(self._held) - starting, self._service
        most = service.admission.places.size + _CALLS_AT_HAND
        return not running or (running < most and not service.budget.is_crowded)

    def _start(self, call: Call) -> None:
        self._tasks.add(task := self._loop.create_task(call.run()))
        task.add_done_callback(self._tasks.discard)

    def _start_held_soon(self) -> None:
        if self._next_start:
            self._next_start.cancel()
        self._next_start = self._loop.call_soon(self._start_held)

    def _start_held(self) -> None:
        self._next_start = None
        for _ in range(_CALLS_IN_A_PASS):
            if not self._held:
                return
            if not self._has_room():
                self._next_start = self._loop.call_later(_LOOK_SECONDS, self._start_held)
                return
            _, call = self._held.popitem(last=False)
            self._note_held(call, -1)
            self._start(call)
        self._start_held_soon()

    def _note_held(self, call: Call, change: int) -> None:
        self._service.admission.open.local += change
        self._held_bytes += change * (costs.HELD_CALL + call.size)
        self._caller.memory.request.lower_to(costs.CALL + self._held_bytes)

    def _forget(self, call: Call) -> None:
        del self._open[call.id]
        if self._held.pop(call.id, None):
            self._note_held(call, -1)
        if self._held:
            self._start_held_soon()
        elif self._has_read_all and not self._open:
            self._writer.finish()

    def _cancel_all(self) -> None:
        for call in list(self._open.values()):
            call.cancel()

    async def _watch_readiness(self) -> None:
        lifecycle = self._service.lifecycle
        while True:
            await lifecycle.change_from(lifecycle.state)
            if lifecycle.state is not State.READY:
                self._writer.next_message().is_closing = True
            if not lifecycle.takes_calls:
                for call in list(self._held.values()):
                    call.refuse(UnavailableError(lifecycle.state.value))
