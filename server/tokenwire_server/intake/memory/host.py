"""The real memory of this process: how much it may have, and how much it has."""

import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil
from cachetools import TTLCache, cached

_LEAST_MIB, _MOST_MIB = 64, 32 << 10


def default_budget_mib(root: Path = Path("/")) -> int:
    """A quarter leaves room for the engine and the caches. The cap lets servers share a host."""
    usable = min([psutil.virtual_memory().total, *_control_group_limits(root)])
    return min(max(usable // 4 >> 20, _LEAST_MIB), _MOST_MIB)


def _control_group_limits(root: Path) -> Iterator[int]:
    """Those of this process's group and of each above it. A container may see only the top one."""
    if not (listing := root / "proc/self/cgroup").exists():
        return
    for line in listing.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, file = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):  # Version 1.
            mount, file = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):  # A group with no limit says "max".
                yield int((mount / folder / file).read_text())


@cached(TTLCache(1, 0.25, time.monotonic))
def resident_bytes() -> int:
    """At most a quarter of a second old. Use it only on the event loop."""
    return psutil.Process().memory_info().rss
