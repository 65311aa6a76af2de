"""One open ChatMany stream: sends its calls in batches, and hands each event to its call."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import grpc

from tokenwire.v1.chat_pb2 import ChatManyRequest, ChatManyResponse
from tokenwire.wire.constants import SHARED_MESSAGE_BYTES
from tokenwire.wire.multiplex.call import SharedCall, failure

CLOSED = grpc.StatusCode.CANCELLED, "Channel closed!"  # gRPC's own words for it.


class Rpc(Protocol):
    """What is used of a call to ChatMany, as grpc.aio has it."""

    async def read(self) -> Any: ...
    async def write(self, request: ChatManyRequest) -> None: ...
    async def done_writing(self) -> None: ...
    def cancel(self) -> object: ...


class Stream:
    def __init__(self, rpc: Rpc, send_elsewhere: Callable[[SharedCall], None]) -> None:
        """The stream's first message has been read."""
        self.opened_at = time.monotonic()
        self.takes_calls = True
        self.calls: dict[int, SharedCall] = {}
        self._rpc = rpc
        self._send_elsewhere = send_elsewhere
        self._unsent: OrderedDict[int, SharedCall] = OrderedDict()
        self._unsent_cancels: list[int] = []
        self._has_work = asyncio.Event()

    def add(self, call: SharedCall) -> None:
        self.calls[call.message.id] = self._unsent[call.message.id] = call
        call.withdraw = self._withdraw
        self._has_work.set()

    def retire(self) -> None:
        """It takes no more calls, and closes once it has none."""
        self.takes_calls = False
        self._has_work.set()

    async def run(self) -> None:
        """Returns once the stream has ended, and each of its calls with it."""
        writing, (code, details) = asyncio.create_task(self._write_all()), CLOSED
        try:
            while (message := await self._rpc.read()) is not grpc.aio.EOF:
                self._hand_out(message)
            code, details = grpc.StatusCode.UNAVAILABLE, "the server ended the shared stream"
        except grpc.RpcError as error:
            # Whatever the status, it is not the fault of each call, so they may be tried again.
            if error.code() is not grpc.StatusCode.CANCELLED:
                code = grpc.StatusCode.UNAVAILABLE
            details = error.details() or error.code().name
        finally:
            self.takes_calls = False
            writing.cancel()
            self._rpc.cancel()
            for call in self.calls.values():
                call.end(failure(code, details))
            self.calls.clear()

    def _hand_out(self, message: ChatManyResponse) -> None:
        calls = self.calls
        if message.is_closing:
            self.retire()
        for event in message.events:
            if not event.is_last:
                if call := calls.get(event.id):
                    call.receive(event)
            elif call := calls.pop(event.id, None):
                if event.error.not_started:
                    self.retire()
                    self._send_elsewhere(call)
                else:
                    call.receive(event)
        if not (calls or self.takes_calls):
            self._has_work.set()

    def _withdraw(self, call: SharedCall) -> None:
        if self.calls.pop(call.message.id, None) and not self._unsent.pop(call.message.id, None):
            self._unsent_cancels.append(call.message.id)
        self._has_work.set()

    async def _write_all(self) -> None:
        with suppress(grpc.RpcError, asyncio.InvalidStateError):  # Reading reports the cause.
            while self.takes_calls or self.calls or self._unsent_cancels:
                if self._unsent or self._unsent_cancels:
                    await self._rpc.write(self._next_message())
                else:
                    self._has_work.clear()
                    await self._has_work.wait()
            await self._rpc.done_writing()

    def _next_message(self) -> ChatManyRequest:
        message, size = ChatManyRequest(cancel=self._unsent_cancels), 0
        self._unsent_cancels.clear()
        while self._unsent:
            call = next(iter(self._unsent.values()))
            if (size := size + call.size) > SHARED_MESSAGE_BYTES and message.ListFields():
                break
            message.calls.append(self._unsent.popitem(last=False)[1].message)
        return message
