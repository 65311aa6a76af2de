"""The LoRA adapters that are served, and the calls that use each."""

import asyncio
import itertools
import logging
import shutil
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tokenwire.errors import InvalidRequestError, ModelNotFoundError, UnsupportedError
from tokenwire_server.chat.capability import Capability
from tokenwire_server.chat.job import Adapter
from tokenwire_server.engines.base import AdapterHost
from tokenwire_server.intake.workers import SINGLE_WORKER, WorkerGroup
from tokenwire_server.service.model import ServedModel
from tokenwire_server.service.tasks import GenerateTask

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
Steady = Callable[[], AbstractAsyncContextManager[None]]
_LONGEST_NAME = 256


class _Loaded:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.calls = 0
        self.idle = asyncio.Event()
        self.idle.set()


class _Retiring(NamedTuple):
    task: asyncio.Task[None]
    was_in_use: bool


class Adapters:
    """Every worker knows the adapters and counts its own calls. Only the leader loads them."""

    def __init__(self, workers: WorkerGroup = SINGLE_WORKER) -> None:
        self._workers = workers
        workers.join(self)
        self._current: dict[str, _Loaded] = {}
        self._replaced: dict[Adapter, _Loaded] = {}
        self._earlier_loads: Counter[str] = Counter()
        self._one_change_at_a_time = asyncio.Lock()
        self._retiring: dict[asyncio.Task[None], str] = {}
        self._numbers = itertools.count(1)
        self._one_load_at_a_time = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._folders: set[Path] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._current

    @property
    def names(self) -> list[str]:
        return list(self._current)

    @contextmanager
    def using(self, name: str) -> Iterator[Adapter | None]:
        """Keeps the weights that the name has now. Gives None for a name that is no adapter's."""
        if not (loaded := self._current.get(name)):
            yield None
            return
        loaded.calls += 1
        loaded.idle.clear()
        try:
            adapter = loaded.adapter
            yield replace(adapter, shares_name=True) if name in self._earlier_loads else adapter
        finally:
            loaded.calls -= 1
            if not loaded.calls:
                loaded.idle.set()

    async def load(
        self, model: ServedModel, name: str, source: str, steady: Steady = nullcontext
    ) -> bool:
        """Says whether an adapter was replaced. It runs to its end even if the caller leaves.

        Within `steady`, the engine's weights neither change nor sleep.
        """
        host = _host_of(model)
        check_name(name, [model.facts.name, *model.facts.other_names])
        if not source or "\0" in source or len(source) > 4096:
            raise InvalidRequestError("must name a folder or a hub repository", field="path")
        return await asyncio.shield(self._spawn(self._load(host, name, source, steady)))

    async def unload(self, model: ServedModel, name: str) -> None:
        """Waits for the calls on the name's earlier weights too."""
        host = _host_of(model)
        self._check_can_remove(host, name, "unloaded")
        if not await asyncio.shield(self._spawn(self._replace(host, name, None))):
            raise ModelNotFoundError(f"no adapter is named {name[:100]!r}", field="name")
        if retiring := [task for task, retired in self._retiring.items() if retired == name]:
            await asyncio.wait(retiring)

    def close(self) -> None:
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)

    def _check_can_remove(self, host: AdapterHost, name: str, fate: str) -> None:
        if name in self and host.removal_obstacle:
            problem = f"{name!r} cannot be {fate}: {host.removal_obstacle}"
            raise UnsupportedError(problem, field="name")

    async def _load(self, host: AdapterHost, name: str, source: str, steady: Steady) -> bool:
        async with self._one_load_at_a_time:
            self._check_can_remove(host, name, "replaced")
            adapter = await asyncio.to_thread(host.stage, name, next(self._numbers), source)
            self._folders.add(adapter.folder)
            try:
                async with steady():
                    await host.add(adapter)
            except Exception:
                await self._delete(adapter.folder)
                raise
            retiring = await self._replace(host, name, adapter)
            log.info("Adapter %r is served, from %r", name, source)
            if retiring and not retiring.was_in_use:  # Its place is free before the next load.
                await retiring.task
            return bool(retiring)

    async def _replace(self, host: AdapterHost, name: str, new: Adapter | None) -> _Retiring | None:
        async with self._one_change_at_a_time:
            old = self._current.get(name)
            in_use = await self._workers.everywhere(self._serve_as, name, new)
        if not old:
            return None
        task = asyncio.create_task(self._retire(host, old.adapter))
        self._retiring[task] = name
        task.add_done_callback(self._retiring.pop)
        return _Retiring(task, any(in_use))

    async def _serve_as(self, name: str, adapter: Adapter | None) -> bool:
        """Says whether calls still use the adapter that had the name."""
        if old := self._current.get(name):
            self._replaced[old.adapter] = old
            self._earlier_loads[name] += 1
        if adapter:
            self._current[name] = _Loaded(adapter)
        elif old:
            del self._current[name]
        return bool(old and old.calls)

    async def _until_unused(self, adapter: Adapter) -> None:
        await self._replaced.pop(adapter).idle.wait()

    async def _note_removed(self, name: str) -> None:
        self._earlier_loads -= Counter([name])

    async def _retire(self, host: AdapterHost, adapter: Adapter) -> None:
        if len(await self._workers.everywhere(self._until_unused, adapter)) < self._workers.size:
            return  # The engine still runs the jobs of a lost worker, which may use the adapter.
        try:
            await host.remove(adapter)
        except Exception:  # The engine may still read the files, so they stay.
            log.exception("The engine did not drop the adapter %r", adapter.name)
        else:
            await self._workers.everywhere(self._note_removed, adapter.name)
            await self._delete(adapter.folder)

    async def _delete(self, folder: Path) -> None:
        await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        self._folders.discard(folder)

    def _spawn(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.remove)
        return task


def check_name(name: str, taken: list[str]) -> None:
    if not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        problem = f"must have 1 to {_LONGEST_NAME} printable characters"
        raise InvalidRequestError(problem, field="name")
    if name in taken:
        raise InvalidRequestError(f"{name!r} is in use as another model's name", field="name")


def _host_of(model: ServedModel) -> AdapterHost:
    host = model.task_offering(Capability.ADAPTERS, GenerateTask).engine.adapters
    assert host, "an engine that has no host lists ADAPTERS as missing"
    return host
