"""Puts a service on the network, over gRPC or REST. The service need not be ready yet."""

import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from tokenwire_server.app.serving import network
from tokenwire_server.app.settings import ListenSettings
from tokenwire_server.gateway import Gateway
from tokenwire_server.gateway.responses import ResponseStore
from tokenwire_server.rpc import loop, make_server
from tokenwire_server.service import Service
from tokenwire_server.telemetry.tracing import Tracer


@asynccontextmanager
async def grpc_listener(
    service: Service,
    address: str,
    credentials: grpc.ServerCredentials | None = None,
    max_connection_age: float | None = None,
    grace: float = 0.5,
) -> AsyncIterator[str]:
    """Yields the address that was bound. At the end, open calls get `grace` seconds."""
    server = make_server(service, max_connection_age)
    if credentials:
        port = server.add_secure_port(address, credentials)
    else:
        port = server.add_insecure_port(address)
    await server.start()
    loop.check_grpc_patch()
    try:
        yield f"{address.rpartition(':')[0]}:{port}"
    finally:
        await server.stop(grace)


@asynccontextmanager
async def rest_listener(
    service: Service,
    listener: socket.socket,
    settings: ListenSettings,
    store: ResponseStore | None = None,
    tracer: Tracer | None = None,
    grace: float = 1,
) -> AsyncIterator[str]:
    """Yields the server's URL. At the end, open requests get `grace` seconds."""
    app = Gateway(
        service,
        service.metrics,
        tracer,
        store,
        budget=service.budget,
        client_timeout=service.client_timeout,
        keyless=settings.keyless_routes,
    )
    async with network.serving_http(app, listener, settings, grace) as url:
        yield url
