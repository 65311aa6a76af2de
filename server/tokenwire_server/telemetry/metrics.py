"""The Prometheus metrics. Their names and labels are public; docs/monitoring.md lists them.

Values are plain numbers that only the event loop writes. The library's own counters take a lock
for each update, which would add 5% to the CPU of a token.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Any, Protocol

from prometheus_client import REGISTRY
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80, 160)
_BOUNDS = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]


class Count(Protocol):
    """A sum over all workers, of which this one writes its part."""

    local: int

    @property
    def total(self) -> int: ...


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * len(_BOUNDS)
        self.sum = 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += 1
        self.sum += seconds


class HttpMetrics(Collector):
    def __init__(self) -> None:
        self.http_requests: Counter[tuple[str, int]] = Counter()
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        self._gauges.append((name, help, read))

    def snapshot(self) -> list[Metric]:
        """These metrics, plus the process's and vLLM's from the global registry."""
        return [*self.collect(), *REGISTRY.collect()]

    def collect(self) -> Iterator[Metric]:
        yield _counter("http_requests", "REST requests.", self.http_requests, "route", "status")
        for name, help, read in self._gauges:
            yield GaugeMetricFamily(f"tokenwire_{name}", help, read())


class Metrics(HttpMetrics):
    def __init__(self, model_name: str, ended_calls: Count) -> None:
        super().__init__()
        self.ended_calls = ended_calls
        self.team_calls: Counter[tuple[str, str]] = Counter()
        self.team_tokens: Counter[tuple[str, str]] = Counter()
        self._model_name = model_name
        self.calls: Counter[tuple[str, str]] = Counter()
        self.tokens = dict.fromkeys(("prompt", "cached", "completion", "unknown"), 0)
        self.duration: defaultdict[str, Histogram] = defaultdict(Histogram)
        self.first_token = Histogram()
        self.between_tokens = Histogram()
        self.cache_lookups: Callable[[], Mapping[str, int]] = dict
        self.image_lookups: Callable[[], Mapping[str, int]] = dict

    def collect(self) -> Iterator[Metric]:
        for family in self._families():
            for sample in family.samples:
                sample.labels["model_name"] = self._model_name
            yield family

    def _families(self) -> Iterator[Metric]:
        yield from super().collect()
        yield _counter("calls", "Finished calls.", self.calls, "method", "status")
        yield _counter("tokens", "Tokens by kind.", self.tokens, "kind")
        yield _counter("team_calls", "Those of named keys.", self.team_calls, "team", "status")
        yield _counter("team_tokens", "Those of named keys.", self.team_tokens, "team", "kind")
        yield _counter("prompt_cache_lookups", "Texts looked up.", self.cache_lookups(), "result")
        yield _counter("image_cache_lookups", "Images looked up.", self.image_lookups(), "result")
        yield _histogram("call_duration", "The time that a call took.", self.duration, "method")
        yield _histogram("time_to_first_token", "From a call's start.", {(): self.first_token})
        yield _histogram("inter_token", "Between a choice's tokens.", {(): self.between_tokens})


def _counter(name: str, help: str, values: Mapping[Any, int], *labels: str) -> Metric:
    family = CounterMetricFamily(f"tokenwire_{name}", help, labels=labels)
    for key, value in list(values.items()):  # A copy, as a scrape runs on another thread.
        family.add_metric(_label_values(key), value)
    return family


def _histogram(name: str, help: str, values: Mapping[Any, Histogram], *labels: str) -> Metric:
    family = HistogramMetricFamily(f"tokenwire_{name}_seconds", help, labels=labels)
    for key, histogram in list(values.items()):
        buckets = list(zip(_BOUNDS, accumulate(histogram.counts), strict=True))
        family.add_metric(_label_values(key), buckets, histogram.sum)
    return family


def _label_values(key: str | tuple[object, ...]) -> list[str]:
    return [key] if isinstance(key, str) else list(map(str, key))
