"""Server reflection that keeps the protos' comments, which Python's own descriptors lose."""

from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

import grpc
from google.protobuf.descriptor_pb2 import FileDescriptorProto, FileDescriptorSet
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from tokenwire.errors import AuthenticationError
from tokenwire_server.rpc import health
from tokenwire_server.rpc.handlers import SERVICES, Context, caller_of, status_of
from tokenwire_server.service import Service

# The two versions have the same messages, and clients differ in which one they try.
_NAMES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


def reflection_handlers(service: Service) -> list[grpc.GenericRpcHandler]:
    data = files("tokenwire.v1").joinpath("descriptors.binpb").read_bytes()
    commented = {
        file.name: file.SerializeToString() for file in FileDescriptorSet.FromString(data).file
    }
    names = [*(descriptor.full_name for descriptor in SERVICES), health.NAME, _NAMES[1]]
    stock: Any = reflection.aio.ReflectionServicer(names)

    async def reflect(requests: Any, context: Context) -> AsyncIterator[ServerReflectionResponse]:
        caller = caller_of(context, service.budget)
        try:
            service.authorize(caller)
        except AuthenticationError as error:
            await context.abort(*status_of(error, caller))
        async for response in stock.ServerReflectionInfo(requests, context):
            found = response.file_descriptor_response.file_descriptor_proto
            for index, plain in enumerate(found):
                found[index] = commented.get(FileDescriptorProto.FromString(plain).name, plain)
            yield response

    handler = grpc.stream_stream_rpc_method_handler(
        reflect, ServerReflectionRequest.FromString, ServerReflectionResponse.SerializeToString
    )
    return [
        grpc.method_handlers_generic_handler(n, {"ServerReflectionInfo": handler}) for n in _NAMES
    ]
