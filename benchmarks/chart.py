"""A speed report as a bar chart."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.speed_report import label, ratio, round_ratios

FASTER, SLOWER, INK = "#6baed6", "#fdae6b", "#222222"


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows, machine = report["rows"], report["machine"]
    places, ratios = range(len(rows)), [ratio(row) for row in rows]
    lows, highs = ([pick(round_ratios(row)) for row in rows] for pick in (min, max))
    targets = [row["ratio"] for row in rows]

    figure = Figure(figsize=(10.5, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, ratios, 0.7, color=[FASTER if value >= 1 else SLOWER for value in ratios])
    axes.hlines(places, lows, highs, color=INK, linewidth=1, label="lowest to highest round")
    axes.plot(targets, places, "D", color="white", markeredgecolor=INK, label="target")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="llama.cpp")
    axes.set_yticks(places, [label(row) for row in rows])
    axes.invert_yaxis()
    axes.secondary_yaxis("right").set_yticks(places, [_figures(row) for row in rows])
    axes.set_xlabel("cpu-backend's speed as a multiple of llama.cpp's (medians)")
    axes.set_title(f"{machine['cpu']}, {machine['cores']} cores, vLLM {machine['vllm']}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    # Text stays text and ids are fixed, so that the same report gives the same small file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


def _figures(row: dict[str, Any]) -> str:
    return f"{ratio(row):.2f}x: {median(row['ours']):.1f} vs {median(row['theirs']):.1f} tokens/s"
