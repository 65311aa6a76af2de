"""What the sync and async clients share: channel settings, stubs and starting a call."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeVar

import grpc
import grpc.aio

from tokenwire._attempts import Attempts
from tokenwire._calls import PreparedCall, Result
from tokenwire._channels import ChannelPool, Stubs
from tokenwire._loop_thread import AwaitableStream, result_of
from tokenwire._settings import (
    authorization,
    checked_metadata,
    checked_session,
    checked_target,
    checked_timeout,
)
from tokenwire.wire.constants import MAX_REQUEST_BYTES, SESSION_KEY
from tokenwire.wire.multiplex import PER_CALL_METADATA, Multiplexer

# Replies can be far larger than their requests: pieces, offsets and logprobs for every token.
MAX_RESPONSE_BYTES = 1 << 30
AUTO_TIMEOUT = 600.0

_Channel = TypeVar("_Channel", grpc.Channel, grpc.aio.Channel)


_HOST = r"(?:localhost|127(?:\.\d+){3}|\[::1\])(?::\d+)?"
_LOOPBACK = re.compile(rf"(?:dns:/*|ipv[46]:)?{_HOST}(?:,{_HOST})*", re.IGNORECASE)
_BALANCING = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},
}
_BY_SESSION = {
    **_BALANCING,
    "loadBalancingConfig": [{"ring_hash_experimental": {"requestHashHeader": SESSION_KEY}}],
}
# Older releases of gRPC fail every call to such a ring unless this is set.
_RING_HASH_SWITCH = "GRPC_EXPERIMENTAL_RING_HASH_SET_REQUEST_HASH_KEY"
_OPTIONS = {
    "grpc.max_send_message_length": MAX_REQUEST_BYTES,
    "grpc.max_receive_message_length": MAX_RESPONSE_BYTES,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 5_000,
}


class _Owner(NamedTuple):
    """A channel works only in the process that opened it, and an async one only in its loop."""

    process: int
    loop: asyncio.AbstractEventLoop | None
    is_for_sessions: bool
    """Such channels choose a replica by a hash, where the others take turns."""


class Connection(Generic[_Channel]):
    _grpc: Any
    _service_config: ClassVar[Mapping[str, Any]] = _BALANCING

    def __init__(
        self,
        target: str = "localhost:50051",
        *,
        model: str = "",
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | Literal["auto"] | None = "auto",
        max_retries: int = 2,
        connections: int | Literal["auto"] = 1,
        multiplex: bool = False,
    ) -> None:
        """Connects on first use.

        Args:
            target: HOST:PORT, also after http:// or https://, or any gRPC target. Calls take turns
                among the healthy servers of a name with several addresses, or of
                "ipv4:10.0.0.1:50051,10.0.0.2:50051".
            model: Use this model or adapter, and fail if it is not served. Default: the server's.
            api_key: Sent as a bearer token with every call, without the white space around it.
            credentials: For TLS, as from `grpc.ssl_channel_credentials`. Default: plain text.
            metadata: More gRPC metadata to send with every call.
            timeout: Seconds that a call may take, a whole stream included. None or inf: no limit.
                "auto": 600 for a whole reply, and for a stream, 600 without a chunk.
            max_retries: How often to try again when a server is unavailable or overloaded.
                A call is never repeated once it has given output.
            connections: How many to open to each server. One reaches only one of a server's
                --workers. "auto" opens as many as it takes to reach all of them.
            multiplex: Put `chat` and `chat_stream` calls on shared streams, which costs both
                ends far less CPU when many are open. Only for AsyncClient.
        """
        if multiplex and self._grpc is not grpc.aio:
            raise TypeError("multiplex is only for AsyncClient; a Client has chat_many")
        target, self._uses_tls = checked_target(target)
        self._multiplexes = multiplex
        if connections != "auto" and connections < 1:
            raise ValueError(f"connections must be 1 or more, not {connections}")
        if max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, not {max_retries}")
        # Even gRPC's transparent retries can hang a blocking stream; see _attempts.py.
        options: list[tuple[str, Any]] = [
            *_OPTIONS.items(),
            ("grpc.enable_retries", int(self._grpc is grpc.aio)),
        ]
        if _LOOPBACK.fullmatch(target):  # Through a proxy, loopback is the proxy's machine.
            options.append(("grpc.enable_http_proxy", 0))
        if connections != 1:  # Otherwise gRPC gives equal channels the same connection.
            options.append(("grpc.use_local_subchannel_pool", 1))
        self.metadata = checked_metadata({**(metadata or {}), **authorization(api_key)})
        self._target = target
        self._credentials = credentials
        self._options = options
        self._connections = connections
        self._model = model
        self._timeout = checked_timeout(timeout)
        self._max_retries = max_retries
        self._pools: dict[_Owner, ChannelPool] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A client is pickled as its settings, and connects again on first use."""
        if self._credentials:
            raise TypeError(
                "a client with credentials cannot be pickled, as gRPC keeps them in native code; "
                "send the certificates instead, and make the client in the other process"
            )
        return {**vars(self), "_pools": {}}

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _pools={})
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Credentials never change, so the copy shares them."""
        memo[id(self)] = twin = self.__copy__()
        memo[id(self._credentials)] = self._credentials
        vars(twin).update(deepcopy(dict(vars(twin)), memo))
        return twin

    @property
    def channel(self) -> _Channel:
        channel: _Channel = self._connection().all[0].channel
        return channel

    @property
    def stubs(self) -> Stubs:
        """The generated stubs, on the next connection in rotation."""
        return self._connection().next().stubs

    def _connection(self, is_for_sessions: bool = False) -> ChannelPool:
        """The channels of this process and, for asyncio, of the running event loop."""
        loop = None
        if self._grpc is grpc.aio:
            with suppress(RuntimeError):
                loop = asyncio.get_running_loop()
        if pool := self._pools.get(owner := _Owner(os.getpid(), loop, is_for_sessions)):
            return pool
        for other in list(self._pools):
            if other.process == owner.process and other.loop and other.loop.is_closed():
                self._pools.pop(other, None)
        if self._credentials or self._uses_tls:
            credentials = self._credentials or grpc.ssl_channel_credentials()
            opener = partial(self._grpc.secure_channel, self._target, credentials)
        else:
            opener = partial(self._grpc.insecure_channel, self._target)
        config = self._service_config
        if is_for_sessions and os.environ.setdefault(_RING_HASH_SWITCH, "true") == "true":
            config = config and _BY_SESSION
        options = [*self._options, ("grpc.service_config", json.dumps(config))]
        # If threads race to here, all get the same pool. The others have not connected yet.
        fresh = ChannelPool(partial(opener, options), self._connections)
        return self._pools.setdefault(owner, fresh)

    def _pools_to_close(self) -> list[tuple[ChannelPool, asyncio.AbstractEventLoop | None]]:
        """Each pool of this process, with its event loop."""
        for is_for_sessions in (False, True):  # One that was never used must refuse calls too.
            self._connection(is_for_sessions)
        return [
            (pool, owner.loop)
            for owner, pool in self._pools.copy().items()
            if owner.process == os.getpid()
        ]

    def _new_multiplexer(self, *, waits_when_full: bool) -> Multiplexer:
        pool = self._connection()

        def open_rpc(metadata: Any) -> Any:
            method = pool.next().stubs.chat.ChatMany
            if self._grpc is grpc.aio:
                return method(metadata=metadata)
            return AwaitableStream(method, metadata)

        multiplexer = Multiplexer(open_rpc, waits_when_full=waits_when_full)
        pool.all_multiplexers.add(multiplexer)
        return multiplexer

    async def _answer_in_batch(self, batch: Multiplexer, call: PreparedCall[Result]) -> Result:
        return call.read(await self._attempts(call, batch=batch).response())

    def _attempts(
        self, call: PreparedCall[Any], is_stream: bool = False, batch: Multiplexer | None = None
    ) -> Attempts:
        """The tries of a call that is part of a `batch` can be awaited, on either client."""
        if hasattr(call.request, "model"):
            call.request.model = call.options.get("model") or self._model
        more = checked_metadata(call.options.get("metadata"))
        if session := checked_session(call.options.get("session_id")):
            more += ((SESSION_KEY, session),)
        metadata = self.metadata + more
        given = call.options.get("timeout")
        timeout = self._timeout if given is None else checked_timeout(given)
        pool, shared = self._connection(bool(session)), batch
        if any(key not in PER_CALL_METADATA for key, _ in more):  # A balancer may route by it.
            shared = None
        elif self._multiplexes and call.service == "chat" and not batch:
            shared = pool.multiplexer or self._new_multiplexer(waits_when_full=False)
            pool.multiplexer = shared

        def send(timeout: float | None) -> Any:
            if shared:
                return shared.start(call.request, metadata, timeout, whole_reply=not is_stream)
            method = getattr(getattr(pool.next(session).stubs, call.service), call.method)
            if batch and self._grpc is not grpc.aio:
                return result_of(method.future(call.request, metadata=metadata, timeout=timeout))
            return method(call.request, metadata=metadata, timeout=timeout)

        max_silence = None
        if timeout == "auto" and batch:  # Its calls wait for each other, for however long.
            timeout = None
        elif timeout == "auto":
            timeout, max_silence = (None, AUTO_TIMEOUT) if is_stream else (AUTO_TIMEOUT, None)
        # A server that refuses a decode frees the prefill's cache, so no second try could use it.
        if call.options.get("kv_transfer_params"):
            return Attempts(send, self._target, timeout, 0, max_silence)
        waits_when_full = bool(batch and not shared)  # On a shared stream, the server holds it.
        return Attempts(
            send, self._target, timeout, self._max_retries, max_silence, waits_when_full
        )
