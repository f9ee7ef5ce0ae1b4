"""Decoding while another process takes one of the cores, against decoding alone."""

import os
import subprocess
import sys
from argparse import Namespace
from functools import partial
from typing import Any

from benchmarks import contest, ours
from benchmarks.workspace import LARGE_MODEL, SMALL_MODEL
from cpu_backend.plugin.benchmark import DECODE, Engine

TARGET = 0.35


def _alone(remote: ours.Remote, _: int) -> float:
    return remote.call(Engine.run, DECODE)["decode"]


def _beside(remote: ours.Remote, pinned: bool, number: int) -> float:
    cpus = sorted(os.sched_getaffinity(0))
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            if pinned:
                os.sched_setaffinity(neighbour.pid, [cpus[number % len(cpus)]])
            return _alone(remote, number)
        finally:
            neighbour.kill()


def measure(options: Namespace) -> dict[str, Any]:
    rows = []
    for model in [options.model] if options.model else [SMALL_MODEL, LARGE_MODEL]:
        for weight_format in options.formats:
            with ours.start(model, ours.FORMATS[weight_format]) as remote:
                for kind in ("pinned", "free"):
                    name = f"{model.rpartition('/')[2]} {weight_format}"
                    case = f"decode tokens/s beside a {kind} process, {name}: alone"
                    sides = partial(_beside, remote, kind == "pinned"), partial(_alone, remote)
                    rows.append(contest.hold(case, TARGET, options.rounds, *sides))
    return {"rows": rows}
