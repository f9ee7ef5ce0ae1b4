"""Decode speed with weights mapped from the store, against weights in private huge pages."""

from argparse import Namespace
from statistics import median
from typing import Any

from benchmarks import ours
from benchmarks.workspace import LARGE_MODEL, SMALL_MODEL, empty_store
from cpu_backend.cli.bench_table import spread, table
from cpu_backend.plugin.benchmark import Engine, Workload

_DECODE = Workload(streams=1, prompt_tokens=1, steps=24)


def _compare(model: str, weight_format: str, rounds: int) -> dict[str, Any]:
    flags = ours.FORMATS[weight_format]
    speeds: dict[str, Any] = {"mapped": [], "private": []}
    with (
        empty_store(),
        ours.start(model, flags) as mapped,
        empty_store(cap="0"),
        ours.start(model, flags) as private,
    ):
        for _ in range(rounds):  # In turns, so that both meet the same noise.
            speeds["mapped"].append(mapped.call(Engine.run, _DECODE)["decode"])
            speeds["private"].append(private.call(Engine.run, _DECODE)["decode"])
    return {"model": model, "format": weight_format, **speeds}


def measure(options: Namespace) -> dict[str, Any]:
    models = [options.model] if options.model else [SMALL_MODEL, LARGE_MODEL]
    return {"rows": [_compare(m, f, options.rounds) for m in models for f in options.formats]}


def _cells(row: dict[str, Any]) -> list[str]:
    ratio = median(a / b for a, b in zip(row["mapped"], row["private"], strict=True))
    speeds = [spread(row["mapped"]), spread(row["private"])]
    return [row["model"], row["format"], *speeds, f"{ratio:.3f}"]


def render(report: dict[str, Any]) -> str:
    header = ["model", "format", "mapped tokens/s", "private", "median ratio"]
    return table(header, [_cells(row) for row in report["rows"]])
