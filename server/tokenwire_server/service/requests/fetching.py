"""Fetches images from the hosts that the operator allows, and from no other."""

import asyncio
from collections.abc import Collection, Sequence
from urllib.parse import urlsplit

import httpx

from tokenwire.errors import InvalidRequestError, TooLargeError, UnsupportedError
from tokenwire.wire.images import is_data_url
from tokenwire_server.intake.memory import costs
from tokenwire_server.intake.memory.leases import Lease
from tokenwire_server.service.requests.images import ImagePart, check_size
from tokenwire_server.startup import StartupError

SECONDS = 20.0
"""For all the URLs of one request together."""
MAX_TOTAL_BYTES = 128 << 20
_MAX_REDIRECTS = 5
_AT_ONCE = 4
_PORTS = {"http": 80, "https": 443}
# An image is compressed already, and unpacking a body would escape the limit on its size.
_HEADERS = {"accept-encoding": "identity", "user-agent": "tokenwire"}

Origin = tuple[bytes, int | None]
"""A host, and its port unless any is allowed."""


class Fetcher:
    def __init__(self, domains: Collection[str]) -> None:
        self._allowed = set(map(_origin, domains))
        self._tls = httpx.create_ssl_context() if domains else None

    async def fetch_into(self, parts: Sequence[ImagePart], lease: Lease) -> None:
        """Replaces each URL, other than a data URL, with the file that it leads to."""
        by_url: dict[str, list[ImagePart]] = {}
        for part in parts:
            if part.content.HasField("image_url") and not is_data_url(part.content.image_url):
                by_url.setdefault(part.content.image_url, []).append(part)
        wanted = [
            (_checked(url, uses[0].field, self._allowed), uses) for url, uses in by_url.items()
        ]
        if not wanted:
            return
        assert self._tls
        # Each request has a client of its own, so that no caller gets another's cookies.
        async with httpx.AsyncClient(verify=self._tls, headers=_HEADERS, timeout=None) as http:
            batch = _Batch(http, self._allowed, lease)
            try:
                async with asyncio.TaskGroup() as group:
                    for url, uses in wanted:
                        group.create_task(batch.fetch(url, uses))
            except ExceptionGroup as failures:
                raise failures.exceptions[0] from None


class _Batch:
    """The downloads of one request, which share its limits."""

    def __init__(self, http: httpx.AsyncClient, allowed: set[Origin], lease: Lease) -> None:
        self._lease = lease
        self._http = http
        self._allowed = allowed
        self._deadline = asyncio.get_running_loop().time() + SECONDS
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._total = 0

    async def fetch(self, url: httpx.URL, parts: list[ImagePart]) -> None:
        field = parts[0].field
        try:
            async with asyncio.timeout_at(self._deadline), self._turns:
                data = await self._follow(url, field)
        except TimeoutError:
            problem = f"was not fetched within {SECONDS:g} seconds"
            raise InvalidRequestError(problem, field=field) from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            problem = f"could not be fetched: {str(error) or type(error).__name__}"
            raise InvalidRequestError(problem, field=field) from None
        self._count(len(data) * (len(parts) - 1), field)
        for part in parts:
            part.content.image = data

    async def _follow(self, url: httpx.URL, field: str) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with self._http.stream("GET", url) as response:
                if not response.next_request:
                    return await self._read(response, field)
                url = _checked(str(response.next_request.url), field, self._allowed, "redirects to")
        raise InvalidRequestError(f"redirects more than {_MAX_REDIRECTS} times", field=field)

    async def _read(self, response: httpx.Response, field: str) -> bytes:
        if response.status_code != 200:
            problem = f"could not be fetched: the host answered with status {response.status_code}"
            raise InvalidRequestError(problem, field=field)
        check_size(int(response.headers.get("content-length", 0)), field)
        data = bytearray()
        async for piece in response.aiter_raw():
            data += piece
            check_size(len(data), field)
            self._count(len(piece), field)
        return bytes(data)

    def _count(self, size: int, field: str) -> None:
        self._total += size
        if self._total > MAX_TOTAL_BYTES:
            problem = f"brings the request's fetched images past {MAX_TOTAL_BYTES} bytes"
            raise TooLargeError(problem, field=field, numbers={"limit": MAX_TOTAL_BYTES})
        self._lease.add_now(size * costs.FETCHED_BYTE)


def _checked(text: str, field: str, allowed: set[Origin], verb: str = "is on") -> httpx.URL:
    """The host is read by the same parser that will connect to it."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    port = url.port or _PORTS.get(url.scheme, 0)
    if url.scheme not in _PORTS or not url.raw_host or not 0 < port < 1 << 16:
        problem = "must lead to an http, https or data URL; the server reads no files for callers"
        raise InvalidRequestError(problem, field=field)
    if allowed.isdisjoint({(url.raw_host, None), (url.raw_host, port)}):
        raise UnsupportedError(
            f"{verb} {url.netloc.decode()[:100]}, which the operator has not listed in "
            "--allowed-media-domains; send the image itself instead",
            field=field,
        )
    return url


def _origin(domain: str) -> Origin:
    # vLLM takes an IPv6 address without brackets.
    is_bare_address = domain.count(":") > 1 and "[" not in domain and "/" not in domain
    authority = f"[{domain}]" if is_bare_address else domain
    try:
        host, port = httpx.URL(f"//{authority}").raw_host, urlsplit(f"//{authority}").port
    except (httpx.InvalidURL, ValueError):
        host = b""
    if not host or not {*"/@*,?# "}.isdisjoint(domain):
        raise StartupError(
            f"--allowed-media-domains takes hosts such as cdn.example or cdn.example:8443, "
            f"one to a word, not {domain!r}."
        )
    return host.lower(), port
