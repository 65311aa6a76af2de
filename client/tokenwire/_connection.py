"""What the sync and async clients share: channel settings, stubs and starting a call."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import grpc
import grpc.aio

from tokenwire._calls import Call
from tokenwire._status import from_rpc_error
from tokenwire.errors import UnavailableError
from tokenwire.v1 import chat_pb2_grpc, completion_pb2_grpc, model_pb2_grpc, tokenizer_pb2_grpc

MAX_REQUEST_BYTES = 32 << 20
# Replies can be far larger than their requests: pieces, offsets and logprobs for every token.
MAX_RESPONSE_BYTES = 1 << 30

_Channel = TypeVar("_Channel", grpc.Channel, grpc.aio.Channel)


def _channel_options(max_retries: int) -> list[tuple[str, Any]]:
    config: dict[str, Any] = {
        "loadBalancingConfig": [{"round_robin": {}}],
        "healthCheckConfig": {"serviceName": ""},
    }
    if max_retries:
        # gRPC retries a call only until the server has sent its first output.
        policy = {
            "maxAttempts": max_retries + 1,
            "initialBackoff": "0.25s",
            "maxBackoff": "5s",
            "backoffMultiplier": 2,
            "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED"],
        }
        config["methodConfig"] = [{"name": [{}], "retryPolicy": policy}]
    return [
        ("grpc.service_config", json.dumps(config)),
        ("grpc.per_rpc_retry_buffer_size", MAX_REQUEST_BYTES),
        ("grpc.max_send_message_length", MAX_REQUEST_BYTES),
        ("grpc.max_receive_message_length", MAX_RESPONSE_BYTES),
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.max_reconnect_backoff_ms", 5_000),
    ]


class Stubs:
    """The generated stubs on a client's channel. Pass `client.metadata` with each call."""

    def __init__(self, channel: Any) -> None:
        self.chat: Any = chat_pb2_grpc.ChatServiceStub(channel)
        self.completion: Any = completion_pb2_grpc.CompletionServiceStub(channel)
        self.tokenizer: Any = tokenizer_pb2_grpc.TokenizerServiceStub(channel)
        self.model: Any = model_pb2_grpc.ModelServiceStub(channel)


class Connection(Generic[_Channel]):
    _grpc: Any

    def __init__(
        self,
        target: str = "localhost:50051",
        *,
        model: str = "",
        api_key: str | None = None,
        credentials: grpc.ChannelCredentials | None = None,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = 600,
        max_retries: int = 2,
    ) -> None:
        """Connects on first use.

        Args:
            target: HOST:PORT, or any gRPC target. Calls take turns among the healthy servers
                of a name with several addresses, or of "ipv4:10.0.0.1:50051,10.0.0.2:50051".
            model: Fail unless the server serves this model. Default: take any.
            api_key: Sent as a bearer token with every call.
            credentials: For TLS, as from `grpc.ssl_channel_credentials`. Default: plain text.
            metadata: More gRPC metadata to send with every call.
            timeout: Seconds that a call may take, a whole stream included. None: no limit.
            max_retries: How often, from 0 to 4, to try again when a server is unavailable or
                overloaded. A call is never repeated once it has given output.
        """
        if not 0 <= max_retries <= 4:
            raise ValueError(f"max_retries must be from 0 to 4, not {max_retries}")
        options = _channel_options(max_retries)
        self.channel: _Channel = (
            self._grpc.secure_channel(target, credentials, options)
            if credentials
            else self._grpc.insecure_channel(target, options)
        )
        self.stubs = Stubs(self.channel)
        key = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self.metadata = _pairs({**(metadata or {}), **key})
        self._target = target
        self._model = model
        self._timeout = timeout

    def _start(self, call: Call[Any]) -> Any:
        call.request.model = self._model
        return getattr(getattr(self.stubs, call.service), call.method)(
            call.request,
            timeout=self._timeout if (own := call.options.get("timeout")) is None else own,
            metadata=self.metadata + _pairs(call.options.get("metadata") or {}),
        )

    @contextmanager
    def _typed_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = from_rpc_error(failure)
            if isinstance(error, UnavailableError):
                error = UnavailableError(f"{self._target} is unavailable: {error}")
            raise error from None


def _pairs(metadata: Mapping[str, str]) -> tuple[tuple[str, str], ...]:
    return tuple((key.lower(), value) for key, value in metadata.items())
