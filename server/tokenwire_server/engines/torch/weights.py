"""Pausing the torch engine, and changing its weights."""

import asyncio
from collections.abc import Callable
from typing import Any

from tokenwire_server.checkpoint import Checkpoint
from tokenwire_server.engines.torch.loading import load_into
from tokenwire_server.weights.updates import UpdateChecker


class TorchWeights:
    shares_cache = False

    def __init__(
        self,
        model: Any,
        checker: UpdateChecker,
        freeze: Callable[[bool], None],
        thaw: Callable[[], None],
    ) -> None:
        """`freeze` blocks until the engine's thread stands still."""
        self._model = model
        self._freeze = freeze
        self._thaw = thaw
        self._checker = checker

    async def freeze(self, clear_caches: bool) -> None:
        await asyncio.to_thread(self._freeze, clear_caches)

    async def thaw(self) -> None:
        self._thaw()

    async def catch_up(self) -> None:
        """This engine has only one worker, which `freeze` has waited for."""

    async def reset_prefix_cache(self, running: bool, external: bool) -> bool:
        """This engine shares nothing between jobs."""
        return True

    def check(self, path: str) -> Checkpoint:
        return self._checker.check(path)

    async def load(self, weights: Checkpoint) -> None:
        await asyncio.to_thread(load_into, self._model, weights)
