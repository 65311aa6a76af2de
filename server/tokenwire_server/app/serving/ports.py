"""The two ports of `tokenwire serve`, which are taken before anything is loaded."""

import logging
import socket
from dataclasses import dataclass

from tokenwire_server.app.serving import network
from tokenwire_server.app.serving.keys import api_keys
from tokenwire_server.app.settings import ServeSettings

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
