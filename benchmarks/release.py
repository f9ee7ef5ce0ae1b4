"""Tokens/s against another installation of cpu-backend, such as the last release."""

import sys
from argparse import Namespace
from dataclasses import astuple, replace
from functools import partial
from typing import Any

from benchmarks import contest, installation, ours
from benchmarks.random_models import SHAPES, random_model
from benchmarks.targets import LONG
from benchmarks.workspace import LARGE_MODEL, SMALL_MODEL
from cpu_backend.plugin.benchmark import BATCH, DECODE, PREFILL, WARM_UP, Phase, Workload

TARGET = 0.97
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"

# The speed of memory flips within seconds, so decoding gets this many times the rounds, each short.
_DECODE_REPEATS = 3
Cases = dict[str, tuple[Workload, Phase]]
_SHORT: Cases = {
    "prefill": (PREFILL, "prefill"),
    "decode": (replace(DECODE, steps=16), "decode"),
    "batch": (BATCH, "decode"),
}
_LONG: Cases = {
    "long prefill": (replace(LONG, steps=0), "prefill"),
    "long decode": (LONG, "decode"),
}
GRID = [
    *((LARGE_MODEL, weight_format, _SHORT) for weight_format in ours.FORMATS),
    *((model, "4-bit", _SHORT) for model in ("wide", MOE_MODEL, "hybrid")),
    (SMALL_MODEL, "8-bit", _LONG),
]


def measure(options: Namespace) -> dict[str, Any]:
    """`--model` chooses among the grid's models, or else adds one."""
    grid = [row for row in GRID if options.model in (None, row[0])]
    grid = grid or [(options.model, weight_format, _SHORT) for weight_format in ours.FORMATS]
    chosen = [row for row in grid if row[1] in options.formats]
    return {"rows": [row for each in chosen for row in _compare(options, *each)]}


def _compare(
    options: Namespace, name: str, weight_format: str, cases: Cases
) -> list[dict[str, Any]]:
    model = str(random_model(name)) if name in SHAPES else name
    # Both engines are loaded at once, so neither may plan with all the memory.
    flags = [*ours.FORMATS[weight_format], "--kv-cache-memory-bytes", "2G", "--max-model-len", "-1"]
    with (
        installation.start(sys.executable, model, flags) as mine,
        installation.start(options.python, model, flags) as theirs,
    ):
        for call in (mine, theirs):
            call("run", *astuple(WARM_UP))
        return [
            contest.hold(
                f"tokens/s, {name.rpartition('/')[2]} {weight_format} {case}: the other",
                TARGET,
                options.rounds * (_DECODE_REPEATS if case == "decode" else 1),
                *(partial(_rate, call, *cases[case]) for call in (mine, theirs)),
            )
            for case in cases
        ]


def _rate(call: installation.Call, workload: Workload, phase: Phase, round_number: int) -> float:
    return call("run", *astuple(workload))[phase]
