"""Where a process takes calls, and who tells it to stop."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.keys import api_keys
from tokenwire_server.app.settings import ServeSettings
from tokenwire_server.intake.workers import SINGLE_WORKER

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ports:
    http: socket.socket
    grpc: socket.socket
    """Close it before gRPC binds the port. gRPC cannot adopt a socket."""

    @classmethod
    def take(cls, settings: ServeSettings) -> "Ports":
        """gRPC's own report of a taken port is many unclear lines, so its port is tried here."""
        http = network.listen(settings.host, settings.http_port, "--http-port")
        if network.is_exposed(http) and not api_keys(settings) and not settings.tls_client_ca:
            log.warning(
                "Anyone who can reach %s can use this server. Set --api-key.", settings.host
            )
        return cls(http, network.listen(settings.host, settings.grpc_port, "--grpc-port"))


class Post:
    """The post of a process that is the whole server. `app.workers` has that of a worker."""

    workers = SINGLE_WORKER

    def __init__(self, ports: Ports) -> None:
        self.ports = ports
        self.stop_requests: asyncio.Queue[int] = asyncio.Queue()
        self.engine_died = asyncio.Event()

    @asynccontextmanager
    async def manned(self) -> AsyncIterator[None]:
        self.stop_requests = network.stop_requested()
        yield

    async def meet(self) -> None:
        """Returns once every worker has come as far as this one."""
