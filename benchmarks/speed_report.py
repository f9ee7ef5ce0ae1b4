"""Verdicts and tables from the samples of a speed run."""

from statistics import median
from typing import Any

from benchmarks import load
from benchmarks.workspace import verdict
from cpu_backend.cli.bench_table import share, spread, table

Row = dict[str, Any]


def ratio(row: Row) -> float:
    return median(row["ours"]) / median(row["theirs"])


def round_ratios(row: Row) -> list[float]:
    return [mine / theirs for mine, theirs in zip(row["ours"], row["theirs"], strict=True)]


def outcome(row: Row) -> str:
    if ratio(row) >= row["ratio"]:
        return verdict(True)
    reached = median(row["ours"]) * row["bytes_per_token"] / median(row["read_bandwidth"])
    if row["bandwidth_share"] and reached >= row["bandwidth_share"]:
        return f"{verdict(True)} (bandwidth)"
    return verdict(False)


def label(row: Row) -> str:
    limited = "" if row["isa"] == "native" else f" ({row['isa']})"
    return f"{row['model'].rpartition('/')[2]} {row['format']} {row['case']}{limited}"


def _speeds(row: Row) -> list[str]:
    ratios = round_ratios(row)
    return [
        label(row),
        spread(row["ours"]),
        f"{spread(row['theirs'])} {row['peer']}",
        f"{ratio(row):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{row['ratio']:g}",
        outcome(row),
    ]


def _shares(row: Row) -> list[str]:
    mine, theirs = median(row["ours"]), median(row["theirs"])
    bandwidth, peak = median(row["read_bandwidth"]), median(row["peak_flops"])
    return [
        label(row),
        share(mine * row["bytes_per_token"], bandwidth),
        share(theirs * row["peer_bytes_per_token"], bandwidth),
        spread([sample / 1e9 for sample in row["read_bandwidth"]]),
        share(mine * row["flops_per_token"], peak),
        share(theirs * row["flops_per_token"], peak),
        spread([sample / 1e9 for sample in row["peak_flops"]], digits=0),
    ]


def render(report: dict[str, Any]) -> str:
    rows = report["rows"]
    speeds = ["tokens/s", "cpu-backend", "llama.cpp", "ratio", "target", ""]
    shares = ["", "GB/s", "llama.cpp", "limit", "GFLOP/s", "llama.cpp", "float32 limit"]
    sections = (
        ", ".join(f"{name}: {value}" for name, value in report["machine"].items()),
        table(speeds, [_speeds(row) for row in rows]),
        "Medians, with the lowest and highest round. The targets are for AVX2, without --model.",
        table(shares, [_shares(row) for row in rows]),
        "Weights and their products only: attention and the KV cache are not counted.",
        load.render(report),
    )
    return "\n\n".join(sections)
