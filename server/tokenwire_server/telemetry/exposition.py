"""The text of /metrics, with the values of several workers added up."""

import os
from collections.abc import Iterable, Sequence

from prometheus_client import CollectorRegistry, generate_latest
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
# Routers and autoscalers read vLLM's gauge, which knows nothing of the calls that wait before it.
_ENGINE_QUEUE, _OUR_QUEUE = "vllm:num_requests_waiting", "tokenwire_unsubmitted_sequences"


class _Families(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def exposition(workers: Sequence[list[Metric]]) -> bytes:
    """Takes each worker's snapshot."""
    by_name: dict[str, list[Metric]] = {}
    for family in (family for snapshot in workers for family in snapshot):
        by_name.setdefault(family.name, []).append(family)
    if SHARED_FILES in os.environ:
        shared = MultiProcessCollector(CollectorRegistry()).collect()  # type: ignore[no-untyped-call]
        by_name = {
            name: families for name, families in by_name.items() if not name.startswith("vllm:")
        }
        by_name |= {family.name: [family] for family in shared}
    merged = {name: _merged(families) for name, families in by_name.items()}
    if _ENGINE_QUEUE in merged and _OUR_QUEUE in merged:
        _spread(round(merged[_OUR_QUEUE].samples[0].value), over=merged[_ENGINE_QUEUE])
    return generate_latest(_Families(merged.values()))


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
