"""Merges the models' metrics into one page."""

from collections.abc import Iterable, Mapping, Sequence

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families

from cpu_backend.router.pool import Model

_LABEL = "model_name"  # As on vLLM's own.


def merge(pages: Mapping[str, str], models: Sequence[Model]) -> bytes:
    """`pages` are by name, of the models that have answered."""
    families: dict[str, Metric] = {}
    for name, page in pages.items():
        for family in text_string_to_metric_families(page):
            samples = [s._replace(labels={_LABEL: name} | s.labels) for s in family.samples]
            family.samples = []
            families.setdefault(family.name, family).samples += samples
    up = GaugeMetricFamily("cpu_backend_model_up", "0 while it is restarted.", labels=[_LABEL])
    restarts = CounterMetricFamily(
        "cpu_backend_model_restarts", "How often its server has died.", labels=[_LABEL]
    )
    for model in models:
        up.add_metric([model.name], model.is_up)
        restarts.add_metric([model.name], model.restarts)
    return generate_latest(_Collector([*families.values(), up, restarts]))


class _Collector:
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families
