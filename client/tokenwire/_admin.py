"""The clients of AdminService."""

import os
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Unpack

from tokenwire import _admin_calls as calls
from tokenwire._async_client import AsyncConnection
from tokenwire._client import BlockingConnection
from tokenwire.options import CallOptions
from tokenwire.v1.admin_pb2 import EngineState

Mode = Literal["keep", "finish", "abort"]
Part = Literal["weights", "kv_cache"]


class Admin(BlockingConnection):
    """Changes what one server serves. `api_key` is its --admin-key. Make one for each replica."""

    # No balancing and no health check: calls must reach this one server, even while it is unready.
    _service_config: ClassVar[Mapping[str, Any]] = {}

    def load_adapter(
        self, name: str, path: str | os.PathLike[str], **options: Unpack[CallOptions]
    ) -> bool:
        """Serves the LoRA adapter at the server's `path`. Says whether it replaced another."""
        return self._unary(calls.load_adapter(name, path, options))

    def unload_adapter(self, name: str, **options: Unpack[CallOptions]) -> None:
        """Stops serving an adapter, and waits for the calls that use it."""
        self._unary(calls.unload_adapter(name, options))

    def pause(self, mode: Mode = "keep", **options: Unpack[CallOptions]) -> EngineState:
        """Stops generating until `resume`. `mode` says what becomes of the running calls."""
        return self._unary(calls.pause(mode, options))

    def resume(self, **options: Unpack[CallOptions]) -> EngineState:
        """Ends a pause."""
        return self._unary(calls.resume(options))

    def reset_prefix_cache(self, **options: Unpack[CallOptions]) -> EngineState:
        """Has the engine forget every cached prefix."""
        return self._unary(calls.reset_prefix_cache(options))

    def update_weights(
        self,
        path: str | os.PathLike[str],
        version: str | int | None = None,
        *,
        mode: Mode = "keep",
        **options: Unpack[CallOptions],
    ) -> EngineState:
        """Serves the weights in the server's folder `path`. Replies then carry `version`."""
        return self._unary(calls.update_weights(path, version, mode, options))

    def sleep(
        self, *, discard_weights: bool = False, abort: bool = False, **options: Unpack[CallOptions]
    ) -> EngineState:
        """Pauses, and frees the GPUs' memory for a trainer."""
        return self._unary(calls.sleep(discard_weights, abort, options))

    def wake(self, *parts: Part, **options: Unpack[CallOptions]) -> EngineState:
        """Takes back the memory that `sleep` freed: the named parts, or all."""
        return self._unary(calls.wake(parts, options))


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

    async def pause(self, mode: Mode = "keep", **options: Unpack[CallOptions]) -> EngineState:
        """Stops generating until `resume`. `mode` says what becomes of the running calls."""
        return await self._unary(calls.pause(mode, options))

    async def resume(self, **options: Unpack[CallOptions]) -> EngineState:
        """Ends a pause."""
        return await self._unary(calls.resume(options))

    async def reset_prefix_cache(self, **options: Unpack[CallOptions]) -> EngineState:
        """Has the engine forget every cached prefix."""
        return await self._unary(calls.reset_prefix_cache(options))

    async def update_weights(
        self,
        path: str | os.PathLike[str],
        version: str | int | None = None,
        *,
        mode: Mode = "keep",
        **options: Unpack[CallOptions],
    ) -> EngineState:
        """Serves the weights in the server's folder `path`. Replies then carry `version`."""
        return await self._unary(calls.update_weights(path, version, mode, options))

    async def sleep(
        self, *, discard_weights: bool = False, abort: bool = False, **options: Unpack[CallOptions]
    ) -> EngineState:
        """Pauses, and frees the GPUs' memory for a trainer."""
        return await self._unary(calls.sleep(discard_weights, abort, options))

    async def wake(self, *parts: Part, **options: Unpack[CallOptions]) -> EngineState:
        """Takes back the memory that `sleep` freed: the named parts, or all."""
        return await self._unary(calls.wake(parts, options))
