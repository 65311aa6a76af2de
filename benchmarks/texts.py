"""Conversations like an agent's: prose and code, from the standard library's own source."""

import inspect
import random
from functools import cache
from importlib import import_module

from benchmarks.clients import Messages

_MODULES = (
    "argparse",
    "asyncio.base_events",
    "decimal",
    "difflib",
    "doctest",
    "inspect",
    "logging",
    "tarfile",
)


@cache
def _lines() -> list[str]:
    sources = (inspect.getsource(import_module(name)) for name in _MODULES)
    return [
        line.strip() for source in sources for line in source.splitlines() if len(line.strip()) > 30
    ]


def history(seed: int, turns: int = 20, size: int = 20_000) -> Messages:
    """Alternating turns that are `size` characters in all. No two seeds share a turn."""
    choose = random.Random(seed).choices
    return [
        {
            "role": ("user", "assistant")[turn % 2],
            "content": "\n".join(choose(_lines(), k=40))[: size // turns].strip(),
        }
        for turn in range(turns)
    ]


def question(number: int) -> Messages:
    return [
        {"role": "user", "content": f"Question {number}: what does the lighthouse keeper do next?"}
    ]
