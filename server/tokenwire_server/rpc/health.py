"""Standard gRPC health. The name "liveness" says live; "" and each service's name say ready."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tokenwire.wire.constants import WORKER_COUNT_KEY, WORKER_KEY
from tokenwire_server.rpc.handlers import SERVICES, Context
from tokenwire_server.service import Service

NAME = "grpc.health.v1.Health"
_MOST_ARRIVING = 4
_READINESS_NAMES = {"", *(service.full_name for service in SERVICES)}


def health_methods(service: Service) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    arriving: list[asyncio.Timeout] = []

    async def status(name: str) -> HealthCheckResponse:
        live, ready = await service.health()
        if name != "liveness" and name not in _READINESS_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = live if name == "liveness" else ready
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    async def read_name(context: Context) -> str:
        """A probe needs no key, and could be as large as any request, so few may arrive at once."""
        if len(arriving) >= _MOST_ARRIVING and not (oldest := arriving.pop(0)).expired():
            oldest.reschedule(0)
        limit = asyncio.timeout(service.client_timeout)
        try:
            async with limit:
                arriving.append(limit)
                return HealthCheckRequest.FromString(await context.read() or b"").service[:100]
        except (TimeoutError, DecodeError):
            problem = "the probe's request is malformed, or did not arrive in time"
        finally:
            with suppress(ValueError):
                arriving.remove(limit)
        return await context.abort(grpc.StatusCode.INVALID_ARGUMENT, problem)

    async def check(_: Any, context: Context) -> HealthCheckResponse:
        response = await status(await read_name(context))
        workers = service.workers
        context.set_trailing_metadata(
            ((WORKER_KEY, str(workers.index)), (WORKER_COUNT_KEY, str(workers.size)))
        )
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no service has that name")
        return response

    async def watch(_: Any, context: Context) -> AsyncIterator[HealthCheckResponse]:
        name, last = await read_name(context), None
        while True:
            state = service.lifecycle.state
            if (response := await status(name)) != last:
                yield (last := response)
            await service.lifecycle.change_from(state)

    codecs: Any = (None, HealthCheckResponse.SerializeToString)
    return {
        "Check": grpc.stream_unary_rpc_method_handler(check, *codecs),
        "Watch": grpc.stream_stream_rpc_method_handler(watch, *codecs),
    }
