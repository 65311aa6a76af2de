"""How busy the server is, in the ORCA reports that gRPC's and Envoy's balancers read."""

import statistics
import struct
import time

from tokenwire_server.service.state.admission import Admission
from tokenwire_server.telemetry.exposition import CACHE_USAGE, ENGINE_QUEUE, routers_gauges
from tokenwire_server.telemetry.metrics import Metrics

LOAD_REPORT_KEY = "endpoint-load-metrics-bin"
# An OrcaLoadReport with two doubles: `rps_fractional` (6) and `application_utilization` (9).
_REPORT = struct.Struct("<BdBd")
_RATE_TAG, _UTILIZATION_TAG = 6 << 3 | 1, 9 << 3 | 1
_RATE_SECONDS = 5.0


class Load:
    def __init__(self, admission: Admission, metrics: Metrics) -> None:
        self.batch_size = admission.places.size
        self._admission = admission
        self._ended = metrics.ended_calls
        self._earlier = self._latest = time.monotonic(), 0  # A time, and the calls ended by then.

    def report(self) -> bytes:
        """Balancers weigh a server by its calls a second over its utilization.

        The utilization is the open choices over the engine's batch, so it passes 1 if they queue.
        It counts the call that has just ended, because a balancer skips a report of zero.
        """
        now, ended = time.monotonic(), self._ended.total
        if now - self._latest[0] > _RATE_SECONDS:
            self._earlier, self._latest = self._latest, (now, ended)
        rate = max(ended - self._earlier[1], 1) / (now - self._earlier[0])
        utilization = (self._admission.open.total + 1) / self.batch_size
        return _REPORT.pack(_RATE_TAG, rate, _UTILIZATION_TAG, utilization)

    def named_metrics(self) -> dict[str, float]:
        """Those that `vllm serve` puts in its header, for all data-parallel ranks together."""
        unsubmitted = self._admission.unsubmitted
        values = {
            gauge.name: [sample.value for sample in gauge.samples]
            for gauge in routers_gauges(unsubmitted)
        }
        return {
            "kv_cache_usage_perc": statistics.fmean(values.get(CACHE_USAGE) or [0]),
            "num_requests_waiting": float(sum(values.get(ENGINE_QUEUE) or [unsubmitted])),
        }
