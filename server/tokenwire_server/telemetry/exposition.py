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
    return generate_latest(_Families(map(_merged, by_name.values())))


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
