"""The same GGUF files on cpu-backend and on its peers, and how long they take to start."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import llama_build, machine, ours
from benchmarks.peer import Peer
from benchmarks.server import serve
from benchmarks.workspace import LARGE_MODEL, MOE_MODEL, empty_store, say
from cpu_backend.plugin.benchmark import BATCH, DECODE, PREFILL, Engine, Phase, Workload

TYPES = ("Q4_K_M", "Q8_0", "Q2_K", "Q6_K", "IQ4_XS")
_TARGETS = {"Q4_K_M": 1.1, "Q8_0": 1.1}
_WORKLOADS: dict[str, tuple[Workload, Phase]] = {
    "prefill": (PREFILL, "prefill"),
    "decode": (replace(DECODE, steps=32), "decode"),
    "batch": (BATCH, "decode"),
}
CASES = (*_WORKLOADS, "start")
_STARTS = 3


def measure(options: Namespace) -> dict[str, Any]:
    models = [options.model] if options.model else [LARGE_MODEL, MOE_MODEL]
    files = {
        (model, kind): llama_build.gguf(model, kind) for model in models for kind in options.types
    }
    rows = []
    if set(options.cases) & _WORKLOADS.keys():
        rows += [row for each, file in files.items() for row in _speeds(*each, file, options)]
    if "start" in options.cases:
        rows += _starts(models[0], files[models[0], options.types[0]])
    return {"machine": machine.describe(), "rows": rows}


def _speeds(model: str, kind: str, file: Path, options: Namespace) -> list[dict[str, Any]]:
    threads = machine.describe()["cores"]
    peers = [Peer("llama.cpp", llama_build.binaries(), file, threads, ())]
    if options.ik:
        peers.append(Peer("ik_llama.cpp", options.ik, file, threads, (), is_ik=True))
    name, rows = f"{model.rpartition('/')[2]} {kind}", []
    with ours.start(str(file), ["--max-model-len", "4096"]) as remote:
        for case in filter(options.cases.__contains__, _WORKLOADS):
            workload, phase = _WORKLOADS[case]
            samples: dict[Peer | None, list[float]] = {side: [] for side in (None, *peers)}
            for number in range(options.rounds):
                for side in list(samples)[:: -1 if number % 2 else 1]:
                    rates = side.run(workload) if side else remote.call(Engine.run, workload)
                    samples[side].append(rates[phase])
                latest = ", ".join(f"{each[-1]:.1f}" for each in samples.values())
                say(f"[{number + 1}/{options.rounds}] {name} {case}: {latest}")
            best = max(peers, key=lambda peer: median(samples[peer]))
            row: dict[str, Any] = {
                "case": f"tokens/s, {name} {case}: {best.label}",
                "target": _TARGETS.get(kind),
            }
            row |= {"peers": {peer.label: samples[peer] for peer in peers}}
            rows.append(row | {"subject": samples[None], "baseline": samples[best]})
        sizes = {
            "subject": [remote.call(Engine.weights).held_bytes / 1e9],
            "baseline": [file.stat().st_size / 1e9],
        }
    return [
        *rows,
        {
            "case": f"GB of weights, {name}: the file",
            "target": 1.1,
            "less_is_better": True,
            **sizes,
        },
    ]


def _starts(model: str, file: Path) -> list[dict[str, Any]]:
    sides = {"subject": (str(file), ()), "baseline": (model, ours.FORMATS["4-bit"])}
    rows: list[dict[str, Any]] = [
        {
            "case": f"seconds, {which} start of {file.name}: cpu_int4",
            "target": target,
            "less_is_better": True,
        }
        for which, target in (("first", 1.0), ("second", 1.1))
    ]
    for number in range(_STARTS):
        for side in list(sides)[:: -1 if number % 2 else 1]:
            with empty_store():
                for row in rows:
                    with serve(*sides[side]) as server:
                        row.setdefault(side, []).append(server.start_seconds)
    return rows
