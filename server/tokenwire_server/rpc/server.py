"""A gRPC server with settings that need no tuning."""

import grpc

from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.rpc.handlers import service_handlers
from tokenwire_server.rpc.health import health_handler
from tokenwire_server.rpc.reflection import reflection_handlers
from tokenwire_server.service import Service


def make_server(service: Service, max_connection_age: float | None = None) -> grpc.aio.Server:
    options = {
        # Otherwise a second server could bind the same port and take half of the calls.
        "grpc.so_reuseport": int(service.workers.size > 1),
        "grpc.enable_channelz": 0,  # Its service is not offered, and it counts every message.
        "grpc.max_receive_message_length": LIMITS.max_request_bytes,
        "grpc.server_handshake_timeout_ms": round(service.client_timeout * 1000),
        # Clients ping during long silent calls. The default answer to that is to hang up.
        "grpc.http2.min_ping_interval_without_data_ms": 500,
        "grpc.keepalive_permit_without_calls": 1,
        # Finds clients that vanished without a word, so that their generations are aborted.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_timeout_ms": 20_000,
        "grpc.http2.max_pings_without_data": 0,
        # Past these, gRPC cancels a burst of calls before we can answer it with a retry delay.
        "grpc.server.max_pending_requests": 20_000,
        "grpc.server.max_pending_requests_hard_limit": 30_000,
    }
    if max_connection_age:  # No grace is set, so running calls are never cut short.
        options["grpc.max_connection_age_ms"] = round(max_connection_age * 1000)
    handlers = [*service_handlers(service), health_handler(service), *reflection_handlers(service)]
    return grpc.aio.server(handlers=handlers, options=list(options.items()))
