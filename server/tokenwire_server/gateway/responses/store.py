"""Where responses are kept: in this process, in Redis, or nowhere."""

import logging
from collections.abc import Awaitable
from typing import Any, Protocol, TypeVar

from cachetools import TTLCache

from tokenwire.errors import UnavailableError
from tokenwire_server.intake.workers import SINGLE_WORKER, WorkerGroup
from tokenwire_server.startup import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")
MAX_BYTES = 256 << 20
MAX_HOURS = 24
_REDIS_TIMEOUT, _CONNECTION_WAIT = 2, 20  # Seconds.


class ResponseStore(Protocol):
    """Every method raises UnavailableError while the store is down."""

    why_missing: str
    """Why a response that was once made may not be here."""

    async def put(self, key: str, value: bytes) -> bool:
        """Whether the value was kept."""

    async def get(self, key: str) -> bytes | None: ...

    async def delete(self, key: str) -> bool: ...


def open_store(where: str, workers: WorkerGroup = SINGLE_WORKER) -> ResponseStore:
    if where == "memory" and workers.size > 1:
        return _LeadersStore(workers)
    if where in ("memory", "none"):
        return MemoryStore(MAX_BYTES if where == "memory" else 0)
    try:
        return RedisStore(where)
    except (ValueError, TypeError):  # The error's text could quote a password.
        problem = "--response-store must be memory, none, or a redis:// URL with known options."
        raise StartupError(problem) from None


class MemoryStore:
    def __init__(self, max_bytes: int, max_seconds: float = MAX_HOURS * 3600) -> None:
        self._values: TTLCache[str, bytes] = TTLCache(max_bytes, max_seconds, getsizeof=len)
        self.why_missing = (
            f"this server keeps only its own, the last {max_bytes >> 20} MiB, for {MAX_HOURS} "
            "hours; with --response-store redis://... replicas and restarts share them"
            if max_bytes
            else "the server runs with --response-store none, and keeps none"
        )

    async def put(self, key: str, value: bytes) -> bool:
        if fits := len(value) <= self._values.maxsize:
            self._values[key] = value
        return fits

    async def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    async def delete(self, key: str) -> bool:
        return self._values.pop(key, None) is not None


class _LeadersStore:
    """Several workers all use the memory of one."""

    def __init__(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self._store = MemoryStore(MAX_BYTES)
        self.why_missing = self._store.why_missing
        workers.join(self._store)

    async def put(self, key: str, value: bytes) -> bool:
        return await self._workers.at_leader(self._store.put, key, value)

    async def get(self, key: str) -> bytes | None:
        return await self._workers.at_leader(self._store.get, key)

    async def delete(self, key: str) -> bool:
        return await self._workers.at_leader(self._store.delete, key)


class RedisStore:
    why_missing = f"the store keeps them for at most {MAX_HOURS} hours"

    def __init__(self, url: str) -> None:
        """Connects on first use, so that the server starts while Redis is down."""
        from redis.asyncio import BlockingConnectionPool, Redis, retry
        from redis.backoff import NoBackoff

        # One step of the engine can end a whole batch. The usual pool refuses those past its size.
        pool: Any = BlockingConnectionPool.from_url(
            url,
            timeout=_CONNECTION_WAIT,
            socket_timeout=_REDIS_TIMEOUT,
            socket_connect_timeout=_REDIS_TIMEOUT,
            retry=retry.Retry(NoBackoff(), 1),  # A restart of Redis leaves a stale connection.
        )
        pool.make_connection()  # Raises now if the URL has an unknown option.
        self._redis = Redis.from_pool(pool)

    async def put(self, key: str, value: bytes) -> bool:
        return bool(await _run_command(self._redis.set(key, value, ex=MAX_HOURS * 3600)))

    async def get(self, key: str) -> bytes | None:
        value = await _run_command(self._redis.get(key))
        return value if isinstance(value, bytes) else None

    async def delete(self, key: str) -> bool:
        return bool(await _run_command(self._redis.delete(key)))


async def _run_command(command: Awaitable[T]) -> T:
    from redis import RedisError

    try:
        return await command
    except (RedisError, OSError) as error:
        log.warning("The response store failed: %s", error)
        raise UnavailableError("the response store is unavailable") from None
