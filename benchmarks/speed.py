"""Alternate this version, the release and the peers on every cell of the grid."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, astuple, replace
from functools import partial
from itertools import groupby
from statistics import median
from typing import Any

import psutil

from benchmarks import installation, llama_build, machine, ours, release_build
from benchmarks.peer import Peer
from benchmarks.random_models import SHAPES, random_model
from benchmarks.speed_report import OURS, RELEASE, is_met
from benchmarks.targets import CASES, GGUF_KINDS, LONG, TARGETS, Target
from benchmarks.workspace import BenchmarkError, checkpoint, say
from cpu_backend.plugin.benchmark import WARM_UP, Phase, Weights, Workload

Side = Callable[[Workload], dict[Phase, float]]
Samples = dict[str, list[dict[Phase, float]]]

# Runs differ by this much on a noisy machine, so one round cannot rule out a peer within it.
NOISE = 0.2
# The speed of memory flips within seconds, so decoding gets this many times the rounds, each short.
_DECODE_REPEATS = 3
# Both engines are loaded at once, so neither may plan with all the memory.
_FLAGS = ("--kv-cache-memory-bytes", "2G", "--max-model-len", "-1")


def contenders(samples: Samples, phases: Sequence[Phase], tolerance: float) -> list[str]:
    """Those that are within `tolerance` of the fastest in some phase."""

    def speed(name: str, phase: Phase) -> float:
        return median(sample[phase] for sample in samples[name])

    least = {p: max((speed(n, p) for n in samples), default=0) * (1 - tolerance) for p in phases}
    return [name for name in samples if any(speed(name, p) >= least[p] for p in phases)]


def measure(options: Namespace) -> dict[str, Any]:
    named = [target for target in TARGETS if options.model in (None, target.model)]
    named = named or [replace(each, model=options.model) for each in TARGETS[:9]]
    targets = [t for t in named if t.format in options.formats and t.case in options.cases]
    if not targets:
        raise BenchmarkError("No cell has that model, one of those formats and one of those cases.")
    if options.ik and not (options.ik / "llama-bench").is_file():
        raise BenchmarkError(f"{options.ik} has no llama-bench. Name ik_llama.cpp's build/bin.")
    report: dict[str, Any] = {"machine": machine.describe(), "rows": []}
    # Everything is built before anything is timed.
    pythons = {OURS: sys.executable, RELEASE: release_build.python()}
    paths = {t.model: _path_of(t.model) for t in targets}
    peers = {t: _peers(t, paths[t.model], options, report["machine"]["cores"]) for t in targets}
    for (model, weight_format), group in groupby(targets, lambda t: (t.model, t.format)):
        flags = [*ours.FORMATS[weight_format], *_FLAGS]
        with ExitStack() as running:
            engines = {
                name: running.enter_context(installation.start(python, paths[model], flags))
                for name, python in pythons.items()
            }
            for call in engines.values():
                call("run", *astuple(WARM_UP))
            for workload, sharing in groupby(group, lambda t: CASES[t.case][0]):
                cells = list(sharing)
                repeats = _DECODE_REPEATS if cells[0].case == "decode" else 1
                rounds = options.rounds * repeats
                report["rows"] += _compare(cells, workload, rounds, engines, peers[cells[0]])
    return report | {"failed": not all(map(is_met, report["rows"]))}


def _path_of(model: str) -> str:
    if model in SHAPES:
        return str(random_model(model))
    checkpoint(model)
    return model


def _peers(target: Target, model: str, options: Namespace, threads: int) -> list[Peer]:
    """Each program on each GGUF type; on long contexts, with and without flash attention."""
    if not options.peers:
        return []
    programs = {"llama.cpp": (llama_build.binaries(), False)}
    if options.ik:
        programs["ik_llama.cpp"] = (options.ik, True)
    ways = [(), ("-fa", "off")] if CASES[target.case][0] == LONG else [()]
    return [
        Peer(
            " ".join([name, kind, *way]), folder, llama_build.gguf(model, kind), threads, way, is_ik
        )
        for name, (folder, is_ik) in programs.items()
        for kind in GGUF_KINDS[target.format]
        for way in ways
    ]


def _compare(
    cells: list[Target],
    workload: Workload,
    rounds: int,
    engines: dict[str, installation.Call],
    peers: list[Peer],
) -> list[dict[str, Any]]:
    """Cells with the same workload share its runs. The order of the sides turns round each time."""
    sides: dict[str, Side] = {name: partial(_run_engine, call) for name, call in engines.items()}
    sides |= {peer.label: partial(_run_peer, peer) for peer in peers if _can_run(peer)}
    samples: Samples = {name: [] for name in sides}
    phases, limits = [CASES[cell.case][1] for cell in cells], []
    for number in range(rounds):
        limits.append(engines[OURS]("limits"))
        for name in list(sides)[:: -1 if number % 2 else 1]:
            samples[name].append(sides[name](workload))
        for cell, phase in zip(cells, phases, strict=True):
            latest = ", ".join(f"{name} {samples[name][-1][phase]:.1f}" for name in sides)
            say(f"[{number + 1}/{rounds}] {cell.model} {cell.format} {cell.case}: {latest}")
        theirs = {name: samples[name] for name in sides if name not in engines}
        sides = {name: sides[name] for name in (*engines, *contenders(theirs, phases, NOISE))}
    weights = Weights(**engines[OURS]("weights"))
    return [
        asdict(cell)
        | {
            "samples": {name: [each[phase] for each in own] for name, own in samples.items()},
            "bytes_per_token": weights.bytes_per_token(workload, phase),
            "flops_per_token": weights.flops_per_token(workload, phase),
            "limits": limits,
        }
        for cell, phase in zip(cells, phases, strict=True)
    ]


def _run_engine(call: installation.Call, workload: Workload) -> dict[Phase, float]:
    return call("run", *astuple(workload))


def _can_run(peer: Peer) -> bool:
    """ik_llama.cpp lacks some architectures."""
    try:
        peer.run(Workload(1, 1, 1))
    except BenchmarkError as error:
        if not peer.is_ik:
            raise
        say(f"{peer.label} is left out: {error}")
        return False
    return True


def _run_peer(peer: Peer, workload: Workload) -> dict[Phase, float]:
    """The engines stay loaded meanwhile, which is fair only if they are asleep."""
    engines = psutil.Process().children(recursive=True)

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in engines)

    began, before = time.perf_counter(), used()
    rates = peer.run(workload)
    busy, seconds = used() - before, time.perf_counter() - began
    if busy > 0.05 + 0.02 * seconds:
        say(f"WARNING: the engines used {busy:.2f} s of CPU in the {seconds:.1f} s of a peer's run")
    return rates
