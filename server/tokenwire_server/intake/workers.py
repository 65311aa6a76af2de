"""What the workers of one server share. Each worker is a process with a whole service in it.

Counts that every call needs are in shared memory. All else is rare, and is asked for in a message.
"""

from collections.abc import Awaitable, Callable, MutableSequence
from enum import Enum, auto
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Count(Enum):
    SEQUENCES = auto()
    ADMITTED = auto()
    SUBMITTED = auto()
    PLACES = auto()
    ENDED_CALLS = auto()
    MEMORY = auto()
    MEMORY_OF_WAITING_CALLS = auto()
    MEMORY_OF_VAST_REPLIES = auto()
    ENGINE_PROGRESS = auto()
    STEPS_READ = auto()
    WAITING_FOR_ENGINE = auto()


class SharedCount:
    """A sum to which each worker gives a part. Only that worker writes it, so there is no lock."""

    __slots__ = ("_index", "_parts")

    def __init__(self, parts: MutableSequence[int], index: int) -> None:
        self._parts = parts
        self._index = index

    @property
    def local(self) -> int:
        """This worker's part."""
        return self._parts[self._index]

    @local.setter
    def local(self, value: int) -> None:
        self._parts[self._index] = value

    @property
    def total(self) -> int:
        return sum(self._parts)

    def try_add(self, more: int, limit: int) -> bool:
        """It adds before it looks, so that two workers cannot both take the last of the room."""
        self._parts[self._index] += more
        if sum(self._parts) <= limit:
            return True
        self._parts[self._index] -= more
        return False


class WorkerGroup:
    """All workers of a server. This class is for one worker; `Peers` in app/ is for several.

    The worker with index 0 is the leader, which carries out all admin calls.
    """

    index = 0
    size = 1

    def shared_count(self, count: Count) -> SharedCount:
        return SharedCount([0], 0)

    def join(self, part: object) -> None:
        """Lets the other workers call this object's methods. There is one of each class."""

    async def everywhere(
        self,
        method: Callable[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Result]:
        """Calls a joined object's method in this worker, and then in all others that are alive."""
        return [await method(*args, **kwargs)]

    async def at_leader(
        self,
        method: Callable[Arguments, Awaitable[Result]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> Result:
        return await method(*args, **kwargs)


SINGLE_WORKER = WorkerGroup()
