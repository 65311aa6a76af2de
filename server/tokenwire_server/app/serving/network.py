"""Ports, TLS files and the HTTP server, for `serve` and `gateway` alike."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import uvicorn
from starlette.middleware.cors import CORSMiddleware

from tokenwire_server.app.settings import ListenSettings, TargetSettings
from tokenwire_server.checkpoint.files import read_text
from tokenwire_server.gateway.http.protocol import Connections, Protocol
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)


_OPEN_FILES = 1 << 20
_LISTENERS = 32
_BACKLOG = 65535  # The kernel lowers it to net.core.somaxconn.


def raise_open_file_limit() -> None:
    """Each connection is an open file, and a shell's usual 1,024 is less than one GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(_OPEN_FILES, hard)
    if 0 <= soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError) as error:
            log.warning("The limit on open files stays at %d: %s", soft, error)


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(addresses, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        advice = f"Choose another with {flag}." if "in use" in cause else "Check --host."
        raise StartupError(f"Cannot listen on {host} port {port}: {cause}. {advice}") from None


def shared_socket(address: Any, family: int) -> socket.socket:
    """Bound to a port that other such sockets can have too. Linux spreads connections over them."""
    bound = socket.socket(family)
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        bound.setsockopt(socket.SOL_SOCKET, option, 1)
    if family == socket.AF_INET6:  # As in `listen`.
        bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
    bound.bind(address)
    return bound


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_exposed(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def server_credentials(settings: ListenSettings) -> grpc.ServerCredentials | None:
    """Also checks the files for REST: a TLS option that cannot be honoured stops start-up."""
    cert, key, authority = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if not (cert or key or authority):
        return None
    if not (cert and key):
        raise StartupError("TLS needs both --tls-cert and --tls-key.")
    pair = (_pem(key) or b"", _pem(cert) or b"")
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        raise StartupError(
            f"--tls-cert, --tls-key and --tls-client-ca must be PEM files, and the key must be "
            f"the certificate's own, unencrypted: {error}"
        ) from None
    return grpc.ssl_server_credentials([pair], _pem(authority), require_client_auth=bool(authority))


def channel_credentials(settings: TargetSettings) -> grpc.ChannelCredentials | None:
    if bool(settings.target_cert) != bool(settings.target_key):
        raise StartupError("--target-cert and --target-key go together.")
    if not (settings.target_tls or settings.target_ca or settings.target_cert):
        return None
    files = (settings.target_ca, settings.target_key, settings.target_cert)
    return grpc.ssl_channel_credentials(*map(_pem, files))


def _pem(path: Path | None) -> bytes | None:
    return read_text(path).encode() if path else None


def stop_requested() -> asyncio.Queue[int]:
    """Returns a queue that receives each SIGTERM and SIGINT."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    return signals


async def first_of(*work: Any) -> int:
    """Runs coroutines until one ends, cancels the rest, and returns that one's position."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    position = min(map(tasks.index, done))
    tasks[position].result()
    return position


class _HttpServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, client_timeout: float) -> None:
        super().__init__(config)
        self._connections = Connections(client_timeout)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Listens in uvicorn's place, which has no setting for the deadline of a TLS handshake."""
        await super().startup([])
        shared, tls = self._connections, self.config.ssl
        protocol = partial(
            Protocol, shared, config=self.config, server_state=self.server_state, app_state={}
        )
        # libuv accepts one connection for each listener in a pass of the loop. A busy server makes
        # few passes, so a probe would wait for seconds behind a burst.
        for listener in [given.dup() for given in sockets or () for _ in range(_LISTENERS)]:
            server = await asyncio.get_running_loop().create_server(
                protocol,
                sock=listener,
                backlog=_BACKLOG,
                ssl=tls,
                ssl_handshake_timeout=shared.client_timeout if tls else None,
            )
            self.servers.append(server)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # Our own signal handlers stay, because they drain gRPC and REST together.


@asynccontextmanager
async def serving_http(
    app: Any, listener: socket.socket, settings: ListenSettings, grace: float
) -> AsyncIterator[str]:
    """Yields the URL. At the end, open requests get `grace` seconds."""
    if settings.cors_origin:
        app = CORSMiddleware(
            app,
            allow_origins=settings.cors_origin,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", "x-tokenwire-ignored"],
        )
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=Protocol,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than most proxies' idle timeout, so that none reuses a connection as we close it.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=grace,  # type: ignore[arg-type]
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        ssl_ca_certs=settings.tls_client_ca,
        ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
    )
    server = _HttpServer(config, settings.client_timeout)
    url = f"{'https' if settings.tls_cert else 'http'}://{address_of(listener)}"
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield url
    finally:
        server.should_exit = True
        await task
