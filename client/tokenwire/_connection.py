"""What the sync and async clients share: channel settings, stubs and starting a call."""

import asyncio
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, Generic, Literal, TypeVar

import grpc
import grpc.aio

from tokenwire._attempts import Attempts
from tokenwire._calls import PreparedCall
from tokenwire._channels import ChannelPool, Stubs
from tokenwire.wire.constants import MAX_REQUEST_BYTES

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
_OPTIONS = {
    "grpc.max_send_message_length": MAX_REQUEST_BYTES,
    "grpc.max_receive_message_length": MAX_RESPONSE_BYTES,
    "grpc.keepalive_time_ms": 30_000,
    "grpc.keepalive_timeout_ms": 20_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 5_000,
}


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
    ) -> None:
        """Connects on first use.

        Args:
            target: HOST:PORT, or any gRPC target. Calls take turns among the healthy servers
                of a name with several addresses, or of "ipv4:10.0.0.1:50051,10.0.0.2:50051".
            model: Use this model or adapter, and fail if it is not served. Default: the server's.
            api_key: Sent as a bearer token with every call.
            credentials: For TLS, as from `grpc.ssl_channel_credentials`. Default: plain text.
            metadata: More gRPC metadata to send with every call.
            timeout: Seconds that a call may take, a whole stream included. None: no limit.
                "auto": 600 for a whole reply, and for a stream, 600 without a chunk.
            max_retries: How often to try again when a server is unavailable or overloaded.
                A call is never repeated once it has given output.
            connections: How many to open to each server. One reaches only one of a server's
                --workers. "auto" opens as many as it takes to reach all of them.
        """
        if connections != "auto" and connections < 1:
            raise ValueError(f"connections must be 1 or more, not {connections}")
        if max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, not {max_retries}")
        # Even gRPC's transparent retries can hang a blocking stream; see _attempts.py.
        options: list[tuple[str, Any]] = [
            *_OPTIONS.items(),
            ("grpc.enable_retries", int(self._grpc is grpc.aio)),
            ("grpc.service_config", json.dumps(self._service_config)),
        ]
        if _LOOPBACK.fullmatch(target):  # Through a proxy, loopback is the proxy's machine.
            options.append(("grpc.enable_http_proxy", 0))
        if connections != 1:  # Otherwise gRPC gives equal channels the same connection.
            options.append(("grpc.use_local_subchannel_pool", 1))
        self._connections = connections
        self._open: Callable[[], _Channel] = (
            partial(self._grpc.secure_channel, target, credentials, options)
            if credentials
            else partial(self._grpc.insecure_channel, target, options)
        )
        self._pool: ChannelPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None
        if self._grpc is not grpc.aio:
            self._connection()
        key = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self.metadata = _pairs({**(metadata or {}), **key})
        self._target = target
        self._model = model
        self._timeout = timeout
        self._max_retries = max_retries

    @property
    def channel(self) -> _Channel:
        channel: _Channel = self._connection().all[0].channel
        return channel

    @property
    def stubs(self) -> Stubs:
        """The generated stubs, on the next connection in rotation."""
        return self._connection().next().stubs

    def _connection(self) -> ChannelPool:
        """An async channel belongs to one event loop, so it opens in the one that uses it."""
        if self._pool is None or (self._loop and self._loop.is_closed()):
            self._pool = ChannelPool(self._open, self._connections)
            self._loop = None
            if self._grpc is grpc.aio:
                with suppress(RuntimeError):
                    self._loop = asyncio.get_running_loop()
        return self._pool

    def _attempts(self, call: PreparedCall[Any], is_stream: bool = False) -> Attempts:
        if hasattr(call.request, "model"):
            call.request.model = call.options.get("model") or self._model
        pool, metadata = self._connection(), _pairs(call.options.get("metadata") or {})

        def send(timeout: float | None) -> Any:
            method = getattr(getattr(pool.next().stubs, call.service), call.method)
            return method(call.request, metadata=self.metadata + metadata, timeout=timeout)

        if (timeout := call.options.get("timeout")) is None:
            timeout = self._timeout
        max_silence = None
        if timeout == "auto":
            timeout, max_silence = (None, AUTO_TIMEOUT) if is_stream else (AUTO_TIMEOUT, None)
        return Attempts(send, self._target, timeout, self._max_retries, max_silence)


def _pairs(metadata: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((key.lower(), value) for key, value in metadata.items())
