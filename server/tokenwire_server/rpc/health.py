"""Standard gRPC health. The name "liveness" says live; "" and each service's name say ready."""

from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from tokenwire.wire.constants import WORKER_COUNT_KEY, WORKER_KEY
from tokenwire_server.rpc.handlers import SERVICES, Context
from tokenwire_server.service import Service

NAME = "grpc.health.v1.Health"
_READINESS_NAMES = {"", *(service.full_name for service in SERVICES)}


def health_handler(service: Service) -> grpc.GenericRpcHandler:
    async def status(name: str) -> HealthCheckResponse:
        live, ready = await service.health()
        if name != "liveness" and name not in _READINESS_NAMES:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = live if name == "liveness" else ready
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")

    async def check(request: HealthCheckRequest, context: Context) -> HealthCheckResponse:
        response = await status(request.service)
        workers = service.workers
        context.set_trailing_metadata(
            ((WORKER_KEY, str(workers.index)), (WORKER_COUNT_KEY, str(workers.size)))
        )
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no service has that name")
        return response

    async def watch(request: HealthCheckRequest, _: Context) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            state = service.lifecycle.state
            if (response := await status(request.service)) != last:
                yield (last := response)
            await service.lifecycle.change_from(state)

    codecs: Any = (HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString)
    return grpc.method_handlers_generic_handler(
        NAME,
        {
            "Check": grpc.unary_unary_rpc_method_handler(check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(watch, *codecs),
        },
    )
