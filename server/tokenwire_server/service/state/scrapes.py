"""The text of /metrics, which stays cheap under a router that asks for it twenty times a second.

The gauges that routers read are always read anew. The rest takes milliseconds to write. So while
scrapes come that fast and the server is busy, it is written every two seconds.
"""

import asyncio
import time
from collections import deque

from prometheus_client.core import Metric

from tokenwire_server.intake.workers import WorkerGroup
from tokenwire_server.service.state.admission import Admission
from tokenwire_server.telemetry.exposition import exposition, routers_gauges, text_of
from tokenwire_server.telemetry.metrics import Metrics

_OLDEST = 2.0  # Seconds.
_FAST = 8  # Scrapes in a second.


class Scrapes:
    def __init__(self, metrics: Metrics, admission: Admission, workers: WorkerGroup) -> None:
        self._metrics = metrics
        self._admission = admission
        self._workers = workers
        workers.join(self)
        self._times: deque[float] = deque(maxlen=_FAST)
        self._text, self._written_at, self._ended_calls = b"", 0.0, 0

    async def text(self, must_be_fresh: bool) -> bytes:
        """The metrics of all workers, added up."""
        now, ended = time.monotonic(), self._metrics.ended_calls.total
        self._times.append(now)
        is_fast = len(self._times) == _FAST and now - self._times[0] < 1
        has_come_to_rest = ended != self._ended_calls and not self._admission.open.total
        if must_be_fresh or has_come_to_rest or not is_fast or now - self._written_at > _OLDEST:
            families = await self._workers.everywhere(self._local_metrics)
            self._text = await asyncio.to_thread(exposition, families)
            self._written_at, self._ended_calls = now, ended
        return self._text + text_of(routers_gauges(self._admission.unsubmitted))

    async def _local_metrics(self) -> list[Metric]:
        return await asyncio.to_thread(self._metrics.snapshot)
