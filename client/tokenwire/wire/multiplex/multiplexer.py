"""Puts chats on shared streams. Calls share one only if their key and other metadata are equal."""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import grpc

from tokenwire.v1.chat_pb2 import ChatCall, ChatRequest
from tokenwire.wire.constants import MAX_REQUEST_BYTES
from tokenwire.wire.multiplex.call import SharedCall, failure
from tokenwire.wire.multiplex.pool import StreamPool
from tokenwire.wire.multiplex.stream import Rpc

Metadata = tuple[tuple[str, Any], ...]
PER_CALL_METADATA = {"x-request-id": "request_id", "traceparent": "traceparent"}
"""The metadata that travels with each call, and the field of ChatCall for it."""
_LARGEST_CALL = MAX_REQUEST_BYTES - 16  # A larger message would end the stream.


class Multiplexer:
    def __init__(self, open_rpc: Callable[[Metadata], Rpc], *, waits_when_full: bool) -> None:
        """`waits_when_full`: for a caller that bounds its open calls itself."""
        self._open_rpc = open_rpc
        self._fails_when_full = not waits_when_full
        self._pools: dict[Metadata, StreamPool] = {}
        self._numbers = itertools.count()

    def start(
        self,
        request: ChatRequest,
        metadata: Iterable[tuple[str, Any]],
        timeout: float | None = None,
        *,
        whole_reply: bool,
    ) -> SharedCall:
        message = ChatCall(
            id=next(self._numbers) % (1 << 31),
            request=request,
            whole_reply=whole_reply,
            timeout=timeout,
            fail_when_full=self._fails_when_full,
        )
        shared = []
        for key, value in metadata:
            if field := PER_CALL_METADATA.get(key):
                setattr(message, field, value or "")
            else:
                shared.append((key, value))
        if (call := SharedCall(message)).size > _LARGEST_CALL:
            problem = f"the request is larger than max ({call.size} vs. {_LARGEST_CALL})"
            call.end(failure(grpc.StatusCode.RESOURCE_EXHAUSTED, problem))
        else:
            self._pool_for(tuple(shared)).send(call)
        return call

    def close(self) -> None:
        """Cancels every stream, and with it every open call."""
        for pool in self._pools.values():
            pool.close()

    def _pool_for(self, metadata: Metadata) -> StreamPool:
        if not (pool := self._pools.get(metadata)):
            forget = partial(self._pools.pop, metadata, None)
            pool = self._pools[metadata] = StreamPool(partial(self._open_rpc, metadata), forget)
        return pool
