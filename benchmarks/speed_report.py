"""Verdicts and tables from the samples of a speed run."""

from statistics import median
from typing import Any

from benchmarks.targets import ENOUGH_BANDWIDTH, ENOUGH_PEAK, LEAST_GAIN
from benchmarks.workspace import verdict
from cpu_backend.cli.bench_table import spread, table

Row = dict[str, Any]
OURS, RELEASE = "cpu-backend", "release"


def speed(row: Row, side: str = OURS) -> float:
    return median(row["samples"][side])


def best_peer(row: Row) -> str | None:
    peers = [side for side in row["samples"] if side not in (OURS, RELEASE)]
    # One that fell far behind has fewer rounds.
    return max(peers, key=lambda side: (len(row["samples"][side]), speed(row, side)), default=None)


def round_ratios(row: Row, side: str) -> list[float]:
    pairs = zip(row["samples"][OURS], row["samples"][side], strict=True)
    return [mine / theirs for mine, theirs in pairs]


def share_of_limit(row: Row) -> float:
    """Of the read bandwidth in decoding, and else of the peak of the format's instructions."""
    work, limit = "flops_per_token", "peak_int8_ops"
    if row["case"].endswith("decode"):
        work, limit = "bytes_per_token", "read_bandwidth"
    elif row["format"] == "16-bit":
        limit = "peak_bfloat16_flops"
    return speed(row) * row[work] / median(each[limit] for each in row["limits"])


def is_met(row: Row) -> bool:
    gain, peer = speed(row) / speed(row, RELEASE), best_peer(row)
    leads = peer is None or speed(row) / speed(row, peer) >= row["lead"]
    enough = ENOUGH_BANDWIDTH if row["case"].endswith("decode") else ENOUGH_PEAK
    return gain >= LEAST_GAIN and ((gain >= row["gain"] and leads) or share_of_limit(row) >= enough)


def label(row: Row) -> str:
    return f"{row['model'].rpartition('/')[2]} {row['format']} {row['case']}"


def _against(row: Row, side: str | None, target: float) -> list[str]:
    if side is None:
        return ["", "", ""]
    figures = spread(row["samples"][side]) + ("" if side == RELEASE else f" {side}")
    return [figures, f"{speed(row) / speed(row, side):.2f}", f"{target:g}"]


def _cells(row: Row) -> list[str]:
    return [
        label(row),
        spread(row["samples"][OURS]),
        *_against(row, RELEASE, row["gain"]),
        *_against(row, best_peer(row), row["lead"]),
        f"{share_of_limit(row):.0%}",
        verdict(is_met(row)),
    ]


def render(report: dict[str, Any]) -> str:
    header = ["tokens/s", OURS, RELEASE, "gain", "target", "best peer", "lead", "target"]
    sections = (
        ", ".join(f"{name}: {value}" for name, value in report["machine"].items()),
        table([*header, "of the limit", ""], [_cells(row) for row in report["rows"]]),
        "Medians, with the lowest and highest round. The limit is the read bandwidth in decoding,\n"
        "and else the peak of the format's instructions. Attention and its cache are not counted.",
    )
    return "\n\n".join(sections)
