"""Alternate llama.cpp and cpu-backend on every target."""

import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import groupby
from statistics import median
from typing import Any

from benchmarks import llama_build, load, machine, ours
from benchmarks.peer import Peer
from benchmarks.targets import GGUF_KINDS, LONG, TARGETS, Target
from benchmarks.workspace import BenchmarkError, say
from cpu_backend.plugin.benchmark import Engine, Phase, Workload

Samples = list[dict[Phase, float]]

# Runs differ by this much on a noisy machine, so one round cannot rule out a peer within it.
NOISE = 0.2


def contenders(
    samples: dict[Peer, Samples], phases: Sequence[Phase], tolerance: float
) -> dict[Peer, Samples]:
    """The ways to run llama.cpp that are within `tolerance` of its fastest in some phase."""

    def speed(peer: Peer, phase: Phase) -> float:
        return median(sample[phase] for sample in samples[peer])

    best = {phase: max(speed(peer, phase) for peer in samples) for phase in phases}
    return {
        peer: runs
        for peer, runs in samples.items()
        if any(speed(peer, phase) >= best[phase] * (1 - tolerance) for phase in phases)
    }


def measure(options: Namespace) -> dict[str, Any]:
    targets = [
        replace(target, model=options.model or target.model)
        for target in TARGETS
        if target.format in options.formats and target.case in options.cases
    ]
    if not targets:
        raise BenchmarkError("No target has one of those formats and one of those cases.")
    targets.sort(key=lambda target: (target.model, list(GGUF_KINDS).index(target.format)))
    report: dict[str, Any] = {"machine": machine.describe(), "rows": [], "loads": []}
    for isa in options.isa or machine.instruction_sets():
        # Everything is built before anything is timed.
        peers = {target: _peers(target, isa, report["machine"]["cores"]) for target in targets}
        for (model, weight_format), group in groupby(targets, lambda t: (t.model, t.format)):
            with ours.start(model, ours.FORMATS[weight_format], isa) as remote:
                report["loads"].append(load.footprint(remote, model, weight_format))
                rows = _compare(remote, {t: peers[t] for t in group}, options.rounds)
            report["rows"] += [row | {"isa": isa} for row in rows]
    return report


def _peers(target: Target, isa: str, threads: int) -> list[Peer]:
    """Each GGUF type of the format; on long contexts, with and without flash attention."""
    variants = [(), ("-fa", "off")] if target.workload == LONG else [()]
    binaries = llama_build.binaries(isa)
    return [
        Peer(
            " ".join([kind, *flags]), binaries, llama_build.gguf(target.model, kind), threads, flags
        )
        for kind in GGUF_KINDS[target.format]
        for flags in variants
    ]


def _compare(
    remote: ours.Remote, peers: dict[Target, list[Peer]], rounds: int
) -> list[dict[str, Any]]:
    """Targets with the same workload share its runs. Who goes first changes every time."""
    mine: dict[Workload, Samples] = defaultdict(list)
    theirs: dict[Workload, dict[Peer, Samples]] = {
        target.workload: {peer: [] for peer in ways} for target, ways in peers.items()
    }
    limits = []
    for number in range(rounds):
        limits.append(remote.call(Engine.limits))
        for workload in theirs:
            sharing = [target for target in peers if target.workload == workload]
            for _ in range(sharing[0].repeats):
                order = 1 if len(mine[workload]) % 2 else -1
                for side in ("ours", "theirs")[::order]:
                    if side == "ours":
                        mine[workload].append(remote.call(Engine.run, workload))
                    else:
                        _run_peers(remote, theirs[workload], workload)
            for target in sharing:
                sides = {"ours": mine[workload]} | {p.label: s for p, s in theirs[workload].items()}
                latest = (f"{name} {runs[-1][target.phase]:.1f}" for name, runs in sides.items())
                say(f"[{number + 1}/{rounds}] {target.format} {target.case}: {', '.join(latest)}")
            phases = [target.phase for target in sharing]
            theirs[workload] = contenders(theirs[workload], phases, 0 if number else NOISE)

    weights = remote.call(Engine.weights)
    rows = []
    for target in peers:
        workload, phase = target.workload, target.phase
        peer, samples = next(iter(contenders(theirs[workload], [phase], 0).items()))
        peer_weights = replace(weights, streamed_bytes=peer.gguf.stat().st_size)
        measured = {
            "ours": [sample[phase] for sample in mine[workload]],
            "theirs": [sample[phase] for sample in samples],
            "peer": peer.label,
            "bytes_per_token": weights.bytes_per_token(workload, phase),
            "peer_bytes_per_token": peer_weights.bytes_per_token(workload, phase),
            "flops_per_token": weights.flops_per_token(workload, phase),
            "read_bandwidth": [limit.read_bandwidth for limit in limits],
            "peak_flops": [limit.peak_flops for limit in limits],
        }
        rows.append(asdict(target) | measured)
    return rows


def _run_peers(remote: ours.Remote, samples: dict[Peer, Samples], workload: Workload) -> None:
    """Our engine stays loaded meanwhile, which is fair only if it is asleep."""
    began, used = time.perf_counter(), remote.cpu_seconds()
    for peer, runs in samples.items():
        runs.append(peer.run(workload))
    busy, seconds = remote.cpu_seconds() - used, time.perf_counter() - began
    if busy > 0.05 + 0.02 * seconds:
        say(
            f"WARNING: our engine used {busy:.2f} s of CPU in the {seconds:.1f} s of the peer's run"
        )
