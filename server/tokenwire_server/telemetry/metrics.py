"""The Prometheus metrics. Their names and labels are public; docs/operations.md lists them."""

from collections.abc import Callable, Iterator

from prometheus_client import (
    REGISTRY,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10, 20, 40, 80, 160)


class HttpMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.http_requests = Counter(
            "tokenwire_http_requests", "REST requests.", ["route", "status"], registry=self.registry
        )

    def exposition(self) -> bytes:
        """Ours, and those of the process and of vLLM, which use the global registry."""
        return generate_latest(self.registry) + generate_latest(REGISTRY)


class Metrics(HttpMetrics):
    def __init__(self) -> None:
        super().__init__()
        self.calls = Counter(
            "tokenwire_calls", "Finished calls.", ["method", "status"], registry=self.registry
        )
        self.duration = self._histogram("call_duration", "The time that a call took.", "method")
        self.first_token = self._histogram("time_to_first_token", "From a call's start.")
        self.between_tokens = self._histogram("inter_token", "Between two tokens of a choice.")
        tokens = Counter("tokenwire_tokens", "Tokens by kind.", ["kind"], registry=self.registry)
        self.prompt_tokens, self.cached_tokens = tokens.labels("prompt"), tokens.labels("cached")
        self.completion_tokens = tokens.labels("completion")
        self.unknown_tokens = tokens.labels("unknown")

    def gauge(self, name: str, help: str, read: Callable[[], float]) -> None:
        Gauge(f"tokenwire_{name}", help, registry=self.registry).set_function(read)

    def watch_prompt_cache(self, hits_and_misses: Callable[[], tuple[int, int]]) -> None:
        self.registry.register(_CacheCollector(hits_and_misses))

    def _histogram(self, name: str, help: str, *labels: str) -> Histogram:
        name = f"tokenwire_{name}_seconds"
        return Histogram(name, help, labels, buckets=_SECONDS, registry=self.registry)


class _CacheCollector(Collector):
    def __init__(self, read: Callable[[], tuple[int, int]]) -> None:
        self._read = read

    def collect(self) -> Iterator[CounterMetricFamily]:
        help = "Look-ups of a prompt's texts in the cache of token ids."
        family = CounterMetricFamily("tokenwire_prompt_cache_lookups", help, labels=["result"])
        for result, count in zip(("hit", "miss"), self._read(), strict=True):
            family.add_metric([result], count)
        yield family
