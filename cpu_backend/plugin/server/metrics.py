"""The `cpu_backend_*` metrics, which follow vLLM's own on /metrics."""

from collections.abc import Iterator, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily
from vllm.v1.metrics.prometheus import get_prometheus_registry

from cpu_backend.host.versions import version_of
from cpu_backend.plugin.status import RankStatus

_RANK = ("engine", "rank")
_GAUGES = {
    "threads": ("threads", "Threads that compute now."),
    "memory_resident_bytes": ("resident_bytes", "What the rank's process holds."),
    "memory_planned_bytes": ("planned_bytes", "The most that it will hold, by the memory plan."),
    "asleep": ("is_asleep", "1 while the rank has given back its weights or its KV cache."),
}


def render(ranks: Sequence[RankStatus]) -> bytes:
    return bytes(generate_latest(get_prometheus_registry()) + generate_latest(_Collector(ranks)))


class _Collector:
    def __init__(self, ranks: Sequence[RankStatus]) -> None:
        self._ranks = [([str(rank.replica), str(rank.rank)], rank) for rank in ranks]

    def collect(self) -> Iterator[Metric]:
        info = InfoMetricFamily("cpu_backend", "The release, and what it runs.", labels=_RANK)
        seconds = _counter("engine_cpu_seconds", "CPU time of the rank's process.")
        steps = _counter("steps", "Steps of the model, by how they ran.", "mode")
        hits = _counter("store_hits", "Entries that the store had.", "kind")
        misses = _counter("store_misses", "Entries that had to be made.", "kind")
        version = version_of("cpu-backend") or ""
        for labels, rank in self._ranks:
            details = {"version": version, "variant": rank.variant, "drafter": rank.drafter}
            info.add_metric(labels, details)
            seconds.add_metric(labels, rank.cpu_seconds)
            counts = ((steps, rank.steps), (hits, rank.store_hits), (misses, rank.store_misses))
            for family, by_label in counts:
                for label, count in by_label.items():
                    family.add_metric([*labels, label], count)
        yield from (info, seconds, steps, hits, misses)
        for name, (field, description) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"cpu_backend_{name}", description, labels=_RANK)
            for labels, rank in self._ranks:
                gauge.add_metric(labels, getattr(rank, field))
            yield gauge


def _counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"cpu_backend_{name}", description, labels=[*_RANK, *labels])
