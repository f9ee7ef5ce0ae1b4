"""Checkpoints that are already quantized: their speed against cpu_int4, size, and faithfulness."""

import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import accuracy, contest, ours
from benchmarks.workspace import LARGE_MODEL, cached, checkpoint, run, say
from cpu_backend.plugin.benchmark import BATCH, DECODE, PREFILL, Engine, Phase, Workload

TARGET, MOST_KL = 0.95, 0.004
SCHEMES = ("gptq-4-128-sym", "gptq-4-128-ordered", "awq-4-128", "W4A16", "W8A8", "FP8_DYNAMIC")
_CASES: dict[str, tuple[Workload, Phase]] = {
    "prefill": (PREFILL, "prefill"),
    "decode": (DECODE, "decode"),
    "batch": (BATCH, "decode"),
}


def _published(model: str, scheme: str) -> Path:
    target = cached(model, "published") / scheme
    if not (target / "config.json").exists():
        say(f"Making {target}")
        run(sys.executable, "-m", "benchmarks.publishing", checkpoint(model), target.parent, scheme)
    return target


def _speed(remote: ours.Remote, workload: Workload, phase: Phase, _: int) -> float:
    return remote.call(Engine.run, workload)[phase]


def _row(
    model: str, scheme: str, baseline: ours.Remote, options: Namespace
) -> list[dict[str, Any]]:
    folder = _published(model, scheme)
    expected = accuracy.reference(f"{folder}.plain") if options.accuracy else None
    four_bits = "-4-128" in scheme or scheme.startswith("W4")
    with ours.start(str(folder), accuracy.FLAGS) as remote:
        rows = [
            contest.hold(
                f"{case} tokens/s, {scheme}: cpu_int4",
                TARGET if four_bits else None,
                options.rounds,
                *(partial(_speed, side, *_CASES[case]) for side in (remote, baseline)),
            )
            for case in options.cases
        ]
        note = f"{scheme}: {remote.call(Engine.weights).held_bytes / 1e9:.3f} GB"
        note += f", loaded in {remote.load_seconds:.0f} s"
        if expected is not None:
            kl = accuracy.divergences(expected["logprobs"], accuracy.predictions(remote, expected))
            note += f", KL {kl.mean():.5f} from its dequantized weights (limit {MOST_KL})"
    rows[-1]["note"] = note
    return rows


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or LARGE_MODEL
    with ours.start(model, ours.FORMATS["4-bit"]) as baseline:
        rows = [row for each in options.schemes for row in _row(model, each, baseline, options)]
    return {"model": model, "rows": rows}
