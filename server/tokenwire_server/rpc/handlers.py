"""Binds each RPC of the protos to the service's method of the same name."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from tokenwire.errors import TokenwireError
from tokenwire.v1 import (
    admin_pb2,
    audio_pb2,
    chat_pb2,
    completion_pb2,
    embedding_pb2,
    model_pb2,
    tokenizer_pb2,
)
from tokenwire.wire.status import DETAILS_KEY, code_of, to_status
from tokenwire_server.intake.caller import Caller
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.budget import Budget
from tokenwire_server.intake.memory.leases import CallMemory
from tokenwire_server.pacing import pacer
from tokenwire_server.rpc.chat_many import serve_many
from tokenwire_server.rpc.receiving import parse, receive
from tokenwire_server.service import Service
from tokenwire_server.service.reply_parts import ReplyPart, chat_chunk, completion_chunk
from tokenwire_server.service.state.load import LOAD_REPORT_KEY

_FILES = (admin_pb2, audio_pb2, chat_pb2, completion_pb2, embedding_pb2, model_pb2, tokenizer_pb2)
SERVICES = [service for file in _FILES for service in file.DESCRIPTOR.services_by_name.values()]
_CHUNK_MAKERS: dict[str, Callable[[Any], Message]] = {
    "ChatChunk": chat_chunk,
    "CompletionChunk": completion_chunk,
}
Context = grpc.aio.ServicerContext[Any, Any]


def service_handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    return [
        grpc.method_handlers_generic_handler(
            descriptor.full_name,
            {method.name: _bind(service, method) for method in descriptor.methods},
        )
        for descriptor in SERVICES
    ]


def caller_of(context: Context, budget: Budget) -> Caller:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return Caller.of(metadata.get("authorization"), metadata.get, CallMemory(budget))


def status_of(error: TokenwireError, caller: Caller) -> tuple[grpc.StatusCode, str, Any]:
    """The arguments of `context.abort`."""
    trailers: list[tuple[str, str | bytes]] = [
        ("x-request-id", caller.request_id),
        (DETAILS_KEY, to_status(error).SerializeToString()),
    ]
    if error.retry_after is not None:
        trailers.append(("grpc-retry-pushback-ms", str(round(error.retry_after * 1000))))
    return code_of(error), str(error), tuple(trailers)


def _bind(service: Service, method: MethodDescriptor) -> "grpc.RpcMethodHandler[Any, Any]":
    needs_admin_key = method.containing_service.name == "AdminService"
    name = re.sub(r"\B([A-Z])", r"_\1", method.name).lower()
    if name == "chat_many":
        return grpc.stream_stream_rpc_method_handler(
            _with_status(service, lambda _, context, caller: serve_many(service, context, caller))
        )
    if method.output_type.name == "EngineState":
        name = "control_engine"
    call = getattr(service.admin if needs_admin_key else service, name)
    request_class = GetMessageClass(method.input_type)

    async def one_request(context: Context, caller: Caller) -> Any:
        with service.receiving(method.name, caller, needs_admin_key):
            data = await receive(context, caller.memory.request, service.client_timeout)
            await pacer().turn()
            return await parse(request_class, data, caller.memory)

    async def requests(incoming: Any, memory: CallMemory) -> AsyncIterator[Any]:
        async for data in incoming:
            yield await parse(request_class, data, memory)
            memory.preparation.lower_to(0)
            memory.request.lower_to(costs.CALL)

    async def unary(_: Any, context: Context, caller: Caller) -> Any:
        data = (await call(await one_request(context, caller), caller)).SerializeToString()
        caller.memory.only_reply().lower_to(len(data) * costs.GRPC_REPLY_BYTE)
        return data

    async def generating(_: Any, context: Context, caller: Caller) -> None:
        sink = _StreamSink(context, _CHUNK_MAKERS[method.output_type.name])
        await call(await one_request(context, caller), caller, sink)

    async def sending(_: Any, context: Context, caller: Caller) -> None:
        request = await one_request(context, caller)
        await call(request, caller, lambda chunk: context.write(chunk.SerializeToString()))

    async def both_ways(incoming: Any, context: Context, caller: Caller) -> None:
        with service.receiving(method.name, caller, needs_admin_key):
            caller.memory.request.raise_now(costs.CALL)
        async with aclosing(call(requests(incoming, caller.memory), caller)) as responses:
            async for response in responses:
                await context.write(response.SerializeToString())

    # Bound as if requests were streams, so that a handler runs while its request still arrives.
    if method.server_streaming:
        one_way = generating if method.output_type.name in _CHUNK_MAKERS else sending
        streaming = both_ways if method.client_streaming else one_way
        return grpc.stream_stream_rpc_method_handler(_with_status(service, streaming))
    return grpc.stream_unary_rpc_method_handler(_with_status(service, unary))


class _StreamSink:
    """A write to grpc.aio must be awaited, so every part goes through the call's own task."""

    keeps_reply = False
    reads_every_usage = True

    def __init__(self, context: Context, make_chunk: Callable[[ReplyPart[Any]], Message]) -> None:
        self._context = context
        self._make_chunk = make_chunk

    def try_write(self, part: ReplyPart[Any]) -> bool:
        return False

    async def write(self, part: ReplyPart[Any]) -> None:
        await self._context.write(self._make_chunk(part).SerializeToString())


def _with_status(
    service: Service, behaviour: Callable[[Any, Context, Caller], Awaitable[Any]]
) -> Any:
    async def handle(incoming: Any, context: Context) -> Any:
        caller = caller_of(context, service.budget)
        memory, task = caller.memory, asyncio.current_task()
        assert task
        task.add_done_callback(memory.close)  # The task also sends the last message.
        # In the trailers, because a client may not retry a call once it has had headers.
        context.set_trailing_metadata((request_id := ("x-request-id", caller.request_id),))
        try:
            result = await behaviour(incoming, context, caller)
            context.set_trailing_metadata((request_id, (LOAD_REPORT_KEY, service.load.report())))
            return result
        except TokenwireError as error:
            status = status_of(error, caller)
        # `abort` leaves this frame in a reference cycle until the next garbage collection. So it
        # is called outside the `except`, to keep no request in memory.
        memory.close()
        return await context.abort(*status)

    return handle
