"""The text of /metrics, with the values of several workers added up."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.core import Metric, Sample
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

SHARED_FILES = "PROMETHEUS_MULTIPROC_DIR"
"""With several workers, this variable names the folder where the library keeps vLLM's values."""
# These describe the whole server or are the same in every worker, so they are not added.
_MERGED_BY_MINIMUM = {
    *("tokenwire_ready", "tokenwire_paused", "tokenwire_memory_budget_bytes"),
    *("python_info", "process_start_time_seconds", "process_max_fds"),
}
ENGINE_QUEUE, CACHE_USAGE = "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"
_ROUTERS_GAUGES = {
    ENGINE_QUEUE,
    CACHE_USAGE,
    "vllm:num_requests_running",
    "vllm:lora_requests_info",
}


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(workers: Sequence[list[Metric]]) -> bytes:
    """Takes each worker's snapshot. It leaves out the `routers_gauges`."""
    by_name: dict[str, list[Metric]] = {}
    for family in (family for snapshot in workers for family in snapshot):
        by_name.setdefault(family.name, []).append(family)
    if SHARED_FILES in os.environ:
        shared = MultiProcessCollector(CollectorRegistry()).collect()  # type: ignore[no-untyped-call]
        by_name = {
            name: families for name, families in by_name.items() if not name.startswith("vllm:")
        }
        by_name |= {family.name: [family] for family in shared}
    return text_of(_merged(by_name[name]) for name in by_name if name not in _ROUTERS_GAUGES)


def routers_gauges(unsubmitted: int) -> list[Metric]:
    """The few gauges of vLLM's that routers choose a replica by. They are quick to read.

    vLLM knows nothing of the choices that wait before it, so those are added to its queue.
    """
    if folder := os.environ.get(SHARED_FILES):
        files = map(str, Path(folder).glob("gauge_*.db"))
        families = MultiProcessCollector.merge(files)  # type: ignore[no-untyped-call]
    else:
        families = REGISTRY.restricted_registry(_ROUTERS_GAUGES).collect()
    gauges = [family for family in families if family.name in _ROUTERS_GAUGES]
    for gauge in gauges:
        if gauge.name == ENGINE_QUEUE:
            _spread(unsubmitted, over=gauge)
    return gauges


def text_of(families: Iterable[Metric]) -> bytes:
    return generate_latest(_Families(families))


def _spread(count: int, over: Metric) -> None:
    """Adds an equal part to each sample. There is one for each data-parallel engine."""
    samples = over.samples
    over.samples = [
        sample._replace(value=sample.value + (count + index) // len(samples))
        for index, sample in enumerate(samples)
    ]


def _merged(families: list[Metric]) -> Metric:
    first, *others = families
    if others:
        samples: dict[object, Sample] = {}
        for sample in (sample for family in families for sample in family.samples):
            if (key := (sample.name, frozenset(sample.labels.items()))) in samples:
                values = sample.value, samples[key].value
                sample = sample._replace(
                    value=(min if first.name in _MERGED_BY_MINIMUM else sum)(values)
                )
            samples[key] = sample
        first.samples = list(samples.values())
    return first
