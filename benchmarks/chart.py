"""A speed report as a bar chart."""

from pathlib import Path
from typing import Any

from benchmarks.speed_report import best_peer, label, round_ratios, speed
from benchmarks.workspace import BenchmarkError

FASTER, SLOWER, INK = "#6baed6", "#fdae6b", "#222222"


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows, machine = report["rows"], report["machine"]
    peers = [peer for row in rows if (peer := best_peer(row))]
    if len(peers) < len(rows):
        raise BenchmarkError("That report has no peers. Run `speed` without --no-peers.")
    cells = list(zip(rows, peers, strict=True))
    places, ratios = range(len(rows)), [speed(row) / speed(row, peer) for row, peer in cells]
    lows, highs = ([pick(round_ratios(*cell)) for cell in cells] for pick in (min, max))
    targets = [row["lead"] for row in rows]

    figure = Figure(figsize=(10.5, 1.8 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.barh(places, ratios, 0.7, color=[FASTER if value >= 1 else SLOWER for value in ratios])
    if lows != highs:
        axes.hlines(places, lows, highs, color=INK, linewidth=1, label="lowest to highest round")
    axes.plot(targets, places, "D", color="white", markeredgecolor=INK, label="target")
    axes.axvline(1, color=INK, linewidth=1, linestyle="--", label="the best peer")
    axes.set_yticks(places, [label(row) for row in rows])
    axes.invert_yaxis()
    axes.secondary_yaxis("right").set_yticks(places, [_figures(*cell) for cell in cells])
    axes.set_xlabel("cpu-backend's speed as a multiple of the best peer's (medians)")
    axes.set_title(f"{machine['cpu']}, {machine['cores']} cores, vLLM {machine['vllm']}")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    # Text stays text and ids are fixed, so that the same report gives the same small file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure.savefig(path, metadata={"Date": None})


def _figures(row: dict[str, Any], peer: str) -> str:
    mine, theirs = speed(row), speed(row, peer)
    both = " vs ".join(f"{each:,.0f}" if each >= 100 else f"{each:.1f}" for each in (mine, theirs))
    return f"{mine / theirs:.2f}x: {both} tokens/s, {peer.split()[0]}"
