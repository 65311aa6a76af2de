"""Shares an event loop during a burst: probes come first, then new calls, and then tokens.

Both transports accept only a few calls in a pass of the loop. While passes are long, a burst stays
in their buffers, where it is neither counted nor ordered.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from weakref import WeakKeyDictionary

_CALLS_IN_A_PASS = 8
_PASSES_TO_ACCEPT, _SECONDS_TO_ACCEPT = 6, 0.001  # At most, for a call that is in those buffers.
_LONGEST_WAY_GIVEN = 0.1
_REST_SECONDS = 0.05


class Pacer:
    def __init__(self) -> None:
        self._in_this_pass = 0
        self._has_begun_one = False
        self._rests_until = 0.0
        self._waiting: deque[Callable[[], object]] = deque()

    def in_turn(self, begin: Callable[[], object]) -> None:
        """Lets a few calls begin in each pass, in the order of their arrival."""
        if not self._in_this_pass:
            asyncio.get_running_loop().call_soon(self._next_pass)
        self._in_this_pass += 1
        self._has_begun_one = True
        if self._waiting or self._in_this_pass > _CALLS_IN_A_PASS:
            self._waiting.append(begin)
        else:
            begin()

    async def turn(self) -> None:
        self.in_turn((has_come := asyncio.Event()).set)
        await has_come.wait()

    def _next_pass(self) -> None:
        loop, self._in_this_pass = asyncio.get_running_loop(), 0
        while self._waiting and self._in_this_pass < _CALLS_IN_A_PASS:
            loop.call_soon(self._waiting.popleft())
            self._in_this_pass += 1
        if self._in_this_pass:
            self._has_begun_one = True
            loop.call_soon(self._next_pass)

    async def until_rested(self) -> None:
        """Await it before a step that may hold the loop for long, and call `rest` after one."""
        while (seconds := self._rests_until - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(seconds)

    def rest(self) -> None:
        self._rests_until = time.monotonic() + _REST_SECONDS

    async def give_way(self) -> None:
        """Await it before much work on tokens. It waits a little, while calls keep pouring in."""
        deadline = time.monotonic() + _LONGEST_WAY_GIVEN
        while self._has_begun_one and time.monotonic() < deadline:
            self._has_begun_one = False
            await asyncio.sleep(_SECONDS_TO_ACCEPT)
            for _ in range(_PASSES_TO_ACCEPT):
                await asyncio.sleep(0)


_pacers: WeakKeyDictionary[asyncio.AbstractEventLoop, Pacer] = WeakKeyDictionary()


def pacer() -> Pacer:
    """The one of the running loop."""
    loop = asyncio.get_running_loop()
    return _pacers.get(loop) or _pacers.setdefault(loop, Pacer())
