"""The clients of AdminService."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from tokenwire import _calls as calls
from tokenwire._async_client import AsyncConnection
from tokenwire._client import BlockingConnection
from tokenwire.options import CallOptions


class Admin(BlockingConnection):
    """Changes what one server serves. `api_key` is its --admin-key. Each replica needs its own."""

    # Calls neither take turns among servers nor wait for one to be ready.
    _service_config: ClassVar[Mapping[str, Any]] = {}

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], **options: Unpack[CallOptions]
    ) -> bool:
        """Serves the LoRA adapter at the server's `path`. Says whether it replaced another."""
        return self._unary(calls.load_adapter(name, path, options))

    def unload_adapter(self, name: str, **options: Unpack[CallOptions]) -> None:
        """Stops serving an adapter, and waits for the calls that use it."""
        self._unary(calls.unload_adapter(name, options))


class AsyncAdmin(AsyncConnection):
    """`Admin` for asyncio."""

    _service_config: ClassVar[Mapping[str, Any]] = {}

    async def load_adapter(
        self, name: str, path: str | os.PathLike[str], **options: Unpack[CallOptions]
    ) -> bool:
        """Serves the LoRA adapter at the server's `path`. Says whether it replaced another."""
        return await self._unary(calls.load_adapter(name, path, options))

    async def unload_adapter(self, name: str, **options: Unpack[CallOptions]) -> None:
        """Stops serving an adapter, and waits for the calls that use it."""
        await self._unary(calls.unload_adapter(name, options))
