"""Two sides that take turns at one measurement. More is better, unless its row says otherwise."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.workspace import say, verdict
from cpu_backend.cli.bench_table import spread, table

Side = Callable[[int], float]


def hold(
    case: str, target: float | None, rounds: int, subject: Side, baseline: Side
) -> dict[str, Any]:
    """Each side is told the round's number. Round 0 is a warm-up, and does not count."""
    row: dict[str, Any] = {"subject": [], "baseline": []}
    for number in range(rounds + 1):
        for name, side in [("subject", subject), ("baseline", baseline)][
            :: -1 if number % 2 else 1
        ]:
            row[name].append(side(number))
        say(f"[{number}/{rounds}] {case}: {row['subject'][-1]:.4g}, {row['baseline'][-1]:.4g}")
    return {"case": case, "target": target, **{name: runs[1:] for name, runs in row.items()}}


def render(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        ratio = median(row["subject"]) / median(row["baseline"])
        digits = 1 if median(row["baseline"]) > 5 else 3
        figures = [spread(row["subject"], digits), spread(row["baseline"], digits), f"{ratio:.2f}"]
        target = row["target"]
        met = target and (ratio <= target if row.get("less_is_better") else ratio >= target)
        return [
            row["case"],
            *figures,
            *([str(target), verdict(met)] if target else ["", ""]),
        ]

    header = ["unit and case: baseline", "measured", "baseline", "ratio", "target", ""]
    notes = [row["note"] for row in report["rows"] if "note" in row]
    return "\n".join([table(header, [cells(row) for row in report["rows"]]), *notes])
