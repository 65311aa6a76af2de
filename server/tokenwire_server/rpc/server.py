"""A gRPC server with settings that need no tuning."""

from typing import Any

import grpc

from tokenwire_server.intake.limits import LIMITS
from tokenwire_server.rpc import health
from tokenwire_server.rpc.handlers import service_handlers
from tokenwire_server.rpc.reflection import reflection_handlers
from tokenwire_server.service import Service

_UNSEEN_CALL = 16 << 10  # Bytes that gRPC holds for a call that we have not accepted yet.


def make_server(service: Service, max_connection_age: float | None = None) -> grpc.aio.Server:
    most_unseen = max(service.budget.capacity // _UNSEEN_CALL, 30_000)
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
        # Past these, gRPC cancels the calls of a burst that we have not yet seen or counted.
        "grpc.server.max_pending_requests": most_unseen,
        "grpc.server.max_pending_requests_hard_limit": most_unseen,
        "grpc.server_max_unrequested_time_in_server": 3600,  # Seconds.
    }
    if max_connection_age:  # No grace is set, so running calls are never cut short.
        options["grpc.max_connection_age_ms"] = round(max_connection_age * 1000)
    handlers = [*service_handlers(service), *reflection_handlers(service)]
    server: Any = grpc.aio.server(handlers=handlers, options=list(options.items()))
    probes = health.health_methods(service)
    # gRPC keeps a line of its own for a registered method, so a probe never waits behind a burst.
    # An old grpcio ignores such methods, and needs the generic handler.
    server.add_registered_method_handlers(health.NAME, probes)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(health.NAME, probes)])
    return server  # type: ignore[no-any-return]
