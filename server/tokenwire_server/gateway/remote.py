"""The gateway's backend when the server is another process, which it calls over gRPC."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import grpc
from cachetools import TTLCache
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from tokenwire import AsyncAdmin, AsyncClient
from tokenwire.errors import InternalError, InvalidRequestError, TokenwireError, UnavailableError
from tokenwire.v1.admin_pb2 import TransferWeightsRequest
from tokenwire.v1.chat_pb2 import ChatChunk, ChatRequest, ChatResponse
from tokenwire.v1.model_pb2 import GetModelRequest
from tokenwire.wire.multiplex import Multiplexer, SharedCall
from tokenwire.wire.status import from_rpc_error
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.keys import Team
from tokenwire_server.intake.memory import costs
from tokenwire_server.service import State
from tokenwire_server.service.admin.rpcs import method_of
from tokenwire_server.service.generation.slow_readers import Backlog
from tokenwire_server.service.reply_parts import Sink, part_of
from tokenwire_server.service.state.interruption import Interruptible
from tokenwire_server.telemetry.exposition import exposition
from tokenwire_server.telemetry.metrics import HttpMetrics

log = logging.getLogger(__name__)

_Scope = Callable[[Caller], AbstractContextManager[None]]


class RemoteBackend:
    """Forwards the caller's own key, so the gateway holds no secret and grants nothing."""

    def __init__(
        self,
        client: AsyncClient,
        admin: AsyncAdmin,
        metrics: HttpMetrics,
        client_timeout: float,
        waits_when_full: bool = False,
    ) -> None:
        """`waits_when_full`: a full queue does not refuse a chat, as the caller bounds them."""

        def on_any_worker(service: str, method: str) -> Any:
            def call(request: Any, metadata: Any) -> Any:
                return getattr(getattr(client.stubs, service), method)(request, metadata=metadata)

            return call

        self._client_timeout = client_timeout
        self._chats = Multiplexer(
            lambda metadata: client.stubs.chat.ChatMany(metadata=metadata),
            waits_when_full=waits_when_full,
        )
        self._health: Any = HealthStub(client.channel)
        self.state = State.READY
        self._metrics = metrics
        self._generations = 0
        self._uploaders: TTLCache[tuple[bytes, bool], bool] = TTLCache(1024, ttl=600)
        self.get_model = _unary(on_any_worker("model", "GetModel"))
        self.list_models = _unary(on_any_worker("model", "ListModels"))
        self.admin = _RemoteAdmin(admin.stubs.admin)  # It also reaches an unready server.
        self.embed = _unary(on_any_worker("embedding", "Embed"), self._generation)
        self.rerank = _unary(on_any_worker("embedding", "Rerank"), self._generation)
        self.classify = _unary(on_any_worker("embedding", "Classify"), self._generation)
        self.transcribe = _unary(on_any_worker("audio", "Transcribe"), self._generation)
        self.transcribe_stream = _sending(
            on_any_worker("audio", "TranscribeStream"), self._generation
        )
        self.tokenize = _unary(on_any_worker("tokenizer", "Tokenize"))
        self.tokenize_chat = _unary(on_any_worker("tokenizer", "TokenizeChat"))
        self.render_chat = _unary(on_any_worker("tokenizer", "RenderChat"))
        self.render_completion = _unary(on_any_worker("tokenizer", "RenderCompletion"))
        self.detokenize = _unary(on_any_worker("tokenizer", "Detokenize"))
        self._shared_chat = _unary(partial(self._chats.start, whole_reply=True), self._generation)
        self._lone_chat = _unary(on_any_worker("chat", "Chat"), self._generation)
        self._lone_stream = _streaming(on_any_worker("chat", "ChatStream"), self._generation)
        self.complete = _unary(on_any_worker("completion", "Complete"), self._generation)
        self.complete_stream = _streaming(
            on_any_worker("completion", "CompleteStream"), self._generation
        )

    async def chat(self, request: ChatRequest, caller: Caller) -> ChatResponse:
        """A call with a router's headers goes alone, since a proxy may route by them too."""
        send = self._lone_chat if caller.routing_headers else self._shared_chat
        return await send(request, caller)  # type: ignore[no-any-return]

    async def chat_stream(
        self, request: ChatRequest, caller: Caller, sink: Sink[ChatChunk]
    ) -> None:
        if caller.routing_headers:
            await self._lone_stream(request, caller, sink)
            return
        call = self._chats.start(request, _metadata(caller), whole_reply=False)
        try:
            with self._generation(caller):
                await _Relay(call, sink, caller, self._client_timeout).send_all()
        except grpc.RpcError as failure:
            raise _translate(failure) from None

    def authorize(self, caller: Caller) -> None:
        """Only the server knows the keys. It checks each call that is forwarded."""
        if self.state is State.DRAINING:
            raise UnavailableError(self.state.value)

    def authorize_admin(self, caller: Caller) -> None:
        """A drain takes admin calls, since paused calls cannot finish without them."""

    async def open_generations(self) -> int:
        return self._generations

    async def exposition(self, must_be_fresh: bool) -> bytes:
        """The gateway's own metrics. The server has a route for its own."""
        return await asyncio.to_thread(lambda: exposition([self._metrics.snapshot()]))

    def load_metrics(self) -> dict[str, float]:
        return {}

    async def team_of(self, caller: Caller) -> Team:
        """The server does not tell the team's other keys."""
        return Team(name=(await self.get_model(GetModelRequest(), caller)).team)

    async def confirm_key(self, caller: Caller) -> None:
        await self.get_model(GetModelRequest(), caller)

    async def confirm_uploader(self, caller: Caller, needs_admin_key: bool) -> None:
        """A key that was right is remembered. The call itself is still checked by the server."""
        key = hashlib.sha256((caller.authorization or "").encode()).digest(), needs_admin_key
        if key in self._uploaders:
            return
        if not needs_admin_key:
            await self.confirm_key(caller)
        else:
            with suppress(InvalidRequestError):  # It names no step, but its key is checked first.
                await self.admin.control_engine(TransferWeightsRequest(), caller)
        self._uploaders[key] = True

    async def health(self) -> tuple[bool, bool]:
        try:
            response = await self._health.Check(HealthCheckRequest(), timeout=2)
        except grpc.RpcError:
            return True, False
        return True, response.status == HealthCheckResponse.SERVING and self.state is State.READY

    @contextmanager
    def _generation(self, caller: Caller) -> Iterator[None]:
        if caller.on_generation:
            caller.on_generation()
        self._generations += 1
        try:
            yield
        finally:
            self._generations -= 1


class _RemoteAdmin:
    def __init__(self, stub: Any) -> None:
        self._stub = stub

    async def _forward(self, request: Message, caller: Caller) -> Any:
        return await _unary(getattr(self._stub, method_of(request)))(request, caller)

    load_adapter = unload_adapter = control_engine = _forward


def _metadata(caller: Caller) -> list[tuple[str, str]]:
    values = {
        "authorization": caller.authorization,
        "x-request-id": caller.request_id,
        "traceparent": caller.traceparent,
        **caller.routing_headers,
    }
    # gRPC takes only printable ASCII, and nothing else could be a valid value anyway.
    return [
        (key, text)
        for key, text in values.items()
        if text and text.isascii() and text.isprintable()
    ]


def _translate(failure: grpc.RpcError) -> TokenwireError:
    error = from_rpc_error(failure)
    if failure.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
        return UnavailableError("the model server is unavailable")  # gRPC's text has its address.
    return error


def _unary(method: Any, during: _Scope = lambda _: nullcontext()) -> Any:
    async def call(request: Any, caller: Caller) -> Any:
        try:
            with during(caller):
                return await method(request, metadata=_metadata(caller))
        except grpc.RpcError as failure:
            raise _translate(failure) from None

    return call


def _streaming(method: Any, during: _Scope) -> Any:
    async def call(request: Any, caller: Caller, sink: Sink[Any]) -> None:
        await _sending(method, during)(request, caller, lambda chunk: sink.write(part_of(chunk)))

    return call


def _sending(method: Any, during: _Scope) -> Any:
    async def call(request: Any, caller: Caller, send: Callable[[Any], Awaitable[None]]) -> None:
        rpc = method(request, metadata=_metadata(caller))
        try:
            with during(caller):
                async for chunk in rpc:
                    await send(chunk)
        except grpc.RpcError as failure:
            raise _translate(failure) from None
        finally:
            rpc.cancel()

    return call


class _Relay:
    """Hands a shared call's chunks to its sink.

    A shared stream cannot wait for one slow reader. So its parts are kept here, within the limits
    that the server would have applied.
    """

    def __init__(
        self, call: SharedCall, sink: Sink[ChatChunk], caller: Caller, client_timeout: float
    ) -> None:
        self._call = call
        self._sink = sink
        self._lease = caller.memory.reply
        self._backlog: Backlog[ChatChunk] = Backlog(client_timeout)
        self._is_writing = False
        self._sending = Interruptible()

    async def send_all(self) -> None:
        call, backlog = self._call, self._backlog
        call.on_chunk = self._take
        try:
            with self._sending:
                while backlog.parts or not call.has_ended:
                    if backlog.parts:
                        self._is_writing = True
                        await self._sink.write(backlog.take())
                        self._is_writing = False
                        self._lease.lower_to(backlog.size)
                    else:
                        await call.until_news()
                await call
        finally:
            call.on_chunk = None
            call.cancel()

    def _take(self, chunk: ChatChunk) -> bool:
        part, backlog = part_of(chunk), self._backlog
        try:
            if not (backlog.parts or self._is_writing) and self._sink.try_write(part):
                return False
            backlog.add(part, is_sent_next=False)
            if self._is_writing:
                backlog.check_blocked_reader(time.monotonic())
            self._lease.raise_now(backlog.size, costs.STREAM_LEEWAY)
        except Exception as error:
            backlog.clear()
            self._sending.interrupt(_public(error))
        return True


def _public(error: Exception) -> TokenwireError:
    if isinstance(error, TokenwireError):
        return error
    log.error("Unexpected failure", exc_info=error)
    return InternalError("internal error")
