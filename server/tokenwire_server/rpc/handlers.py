"""Binds each RPC of the protos to the service's method of the same name."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from tokenwire.errors import InvalidRequestError, TokenwireError
from tokenwire.v1 import (
    admin_pb2,
    chat_pb2,
    completion_pb2,
    embedding_pb2,
    model_pb2,
    tokenizer_pb2,
)
from tokenwire.wire.status import DETAILS_KEY, code_of, to_status
from tokenwire_server.service import Caller, Service

SERVICES = [
    service
    for module in (admin_pb2, chat_pb2, completion_pb2, embedding_pb2, model_pb2, tokenizer_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]
Context = grpc.aio.ServicerContext[Any, Any]


def service_handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    return [
        grpc.method_handlers_generic_handler(
            descriptor.full_name,
            {method.name: _bind(service, method) for method in descriptor.methods},
        )
        for descriptor in SERVICES
    ]


def caller_of(context: Context) -> Caller:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return Caller(*map(metadata.get, ("authorization", "x-request-id", "traceparent")))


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
    call: Any = partial(service.administer, method.name)
    if method.containing_service.name != "AdminService":
        call = getattr(service, re.sub(r"\B([A-Z])", r"_\1", method.name).lower())
    request_class = GetMessageClass(method.input_type)

    # Left to gRPC, a message that cannot be parsed would be reported as the server's fault.
    def parse(data: bytes) -> Any:
        try:
            return request_class.FromString(data)
        except DecodeError:
            problem = (
                f"the request is not a valid {request_class.__name__}, or its text is not UTF-8"
            )
            raise InvalidRequestError(problem) from None

    async def unary(data: bytes, context: Context, caller: Caller) -> Any:
        return (await call(parse(data), caller)).SerializeToString()

    async def streaming(incoming: Any, context: Context, caller: Caller) -> None:
        request = (
            (parse(data) async for data in incoming) if method.client_streaming else parse(incoming)
        )
        async with aclosing(call(request, caller)) as responses:
            async for response in responses:
                await context.write(response.SerializeToString())

    if not method.server_streaming:
        return grpc.unary_unary_rpc_method_handler(_with_status(unary))
    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(_with_status(streaming))
    return grpc.unary_stream_rpc_method_handler(_with_status(streaming))


def _with_status(behaviour: Callable[[Any, Context, Caller], Awaitable[Any]]) -> Any:
    async def handle(incoming: Any, context: Context) -> Any:
        caller = caller_of(context)
        # In the trailers, because a client may not retry a call once it has had headers.
        context.set_trailing_metadata((("x-request-id", caller.request_id),))
        try:
            return await behaviour(incoming, context, caller)
        except TokenwireError as error:
            status = status_of(error, caller)
        # `abort` leaves this frame in a reference cycle until the next garbage collection. So it
        # is called outside the `except`, with the request dropped, to keep neither in memory.
        del incoming
        return await context.abort(*status)

    return handle
