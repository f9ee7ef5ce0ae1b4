"""The targets for many threads, and the tables."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.cores.projection import SERVERS
from benchmarks.workspace import verdict
from cpu_backend.cli.bench_table import table


class Check(NamedTuple):
    what: str
    figure: str
    target: str
    is_met: bool


def checks(report: dict[str, Any]) -> Iterator[Check]:
    for name, shape in report["shapes"].items():
        at_64, at_192, barriers = (0.7, 0.5, 9) if shape["has_experts"] else (0.8, 0.6, 6)
        balances = [("decode", "64", at_64), ("decode", "192", at_192)]
        for case, threads, least in [*balances, ("batch", "64", 0.85), ("prefill", "64", 0.85)]:
            balance = shape[case][threads]["balance"]
            what = f"{name}: balance of {case} on {threads}"
            yield Check(what, f"{balance:.1%}", f"{least:.0%}", balance >= least)
        found = shape["decode"]["64"]["barriers_in_a_layer"]
        yield Check(f"{name}: barriers in a layer", str(found), str(barriers), found <= barriers)
        if "attention" in shape:
            ratio = shape["attention"][1] / shape["attention"][0]
            yield Check(f"{name}: attention, 4 tokens over 1", f"{ratio:.2f}", "4", ratio <= 4)
        for case, speed_up in shape["speed-up"].items():
            predicted, measured = speed_up["predicted"], speed_up["measured"]
            what = f"{name}: {case} on two threads, predicted and measured"
            figure = f"{predicted:.2f}x, {measured:.2f}x"
            yield Check(what, figure, "within 15%", abs(predicted / measured - 1) <= 0.15)


def render(report: dict[str, Any]) -> str:
    shapes = report["shapes"]
    cases = ("decode", "batch", "prefill")
    measured = [
        [
            name,
            *(str(shape["decode"]["64"][key]) for key in ("barriers", "one_thread_phases")),
            *(" / ".join(f"{100 * s['balance']:.0f}" for s in shape[c].values()) for c in cases),
        ]
        for name, shape in shapes.items()
    ]
    projected = [
        [name, *(" / ".join(f"{shape['projected'][c][s]:.0f}" for c in cases) for s in SERVERS)]
        for name, shape in shapes.items()
    ]
    verdicts = [[*check[:3], verdict(check.is_met)] for check in checks(report)]
    return "\n\n".join(
        [
            "Measured on virtual threads. Balance is in percent, on 16 / 64 / 192 of them.",
            table(["", "barriers", "one-thread phases", *cases], measured),
            "Projections, not measurements: tokens/s of decode / batch / prefill.",
            table(["", *SERVERS], projected),
            table(["", "figure", "target", ""], verdicts),
        ]
    )
