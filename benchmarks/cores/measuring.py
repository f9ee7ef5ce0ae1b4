"""Starts each shape with random weights, and sums its phases up to the whole model's depth."""

import os
import tempfile
from argparse import Namespace
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import machine, ours
from benchmarks.cores import projection, steps
from benchmarks.cores.report import checks
from benchmarks.cores.shapes import SHAPES, Shape
from benchmarks.workspace import BenchmarkError, empty_store
from cpu_backend.kernels.team import Phase
from cpu_backend.plugin.benchmark import BATCH, PREFILL, Engine, Workload

# The last step of each is the one that is measured.
CASES = {"decode": Workload(1, 2048, 1), "batch": BATCH, "prefill": PREFILL}
_TOKENS = {"decode": 1, "batch": BATCH.streams, "prefill": PREFILL.prompt_tokens}
_REPEATS = {"decode": 15, "batch": 9, "prefill": 3}
_ROUNDS = 5
_THREADS = (16, 64, 192)
_MIXERS = ("attention", "recurrence")  # Every layer has exactly one.
_ATTENTION_SHAPES, _LONG_CONTEXT = ("Llama-8B", "Qwen3-30B-A3B"), 16384
_FLAGS = ("--load-format=dummy", "--skip-tokenizer-init", "--max-model-len=2304")
_FLAGS_OF_STEP = ("--max-num-seqs=16", "--max-num-batched-tokens=512")


@dataclass(frozen=True)
class _Step:
    layers: list[Phase]
    head: list[Phase]
    """And the look-up of the tokens, which also runs once."""
    rounds: float
    """How often the whole model has the layers that ran."""

    def total(self, field: str) -> float:
        layers, head = (sum(getattr(p, field) for p in part) for part in (self.layers, self.head))
        return self.rounds * layers + head

    def seconds_on(self, server: projection.Server) -> float:
        layers, head = (projection.seconds(part, server) for part in (self.layers, self.head))
        return self.rounds * layers + head

    def summary(self, threads: int) -> dict[str, Any]:
        mixers = [i for i, phase in enumerate(self.layers) if phase.name in _MIXERS]
        return {
            "balance": self.total("work_nanoseconds") / threads / self.total("longest_nanoseconds"),
            "barriers": round(self.rounds * len(self.layers)) + len(self.head),
            "barriers_in_a_layer": max(b - a for a, b in pairwise(mixers)),
            "one_thread_phases": round(self.total("on_one_thread")),
            "phases": [phase._asdict() for phase in (*self.layers, *self.head)],
        }


def measure(options: Namespace) -> dict[str, Any]:
    if options.model not in (None, *SHAPES):
        raise BenchmarkError(f"{options.model} is no shape. Choose among {', '.join(SHAPES)}.")
    report: dict[str, Any] = {"machine": machine.describe(), "shapes": {}}
    with empty_store(cap="0"):
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        for name in [options.model] if options.model else SHAPES:
            with tempfile.TemporaryDirectory() as folder:
                SHAPES[name].save(Path(folder))
                flags = [*ours.FORMATS[options.formats[0]], *_FLAGS, *_FLAGS_OF_STEP]
                with ours.start(folder, flags) as remote:
                    report["shapes"][name] = _measure(remote, name, report["machine"]["cores"])
    return report | {"failed": not all(check.is_met for check in checks(report))}


def _measure(remote: ours.Remote, name: str, cores: int) -> dict[str, Any]:
    shape = SHAPES[name]
    found: dict[str, Any] = {"has_experts": shape.has_experts, "projected": {}, "speed-up": {}}
    for case, workload in CASES.items():
        remote.call(Engine.run, workload)
        by_threads = {count: _step(remote, shape, count, _REPEATS[case]) for count in _THREADS}
        found[case] = {str(count): step.summary(count) for count, step in by_threads.items()}
        found["projected"][case] = {
            label: _TOKENS[case]
            / (by_threads[server.cores].seconds_on(server) + projection.PYTHON_SECONDS)
            for label, server in projection.SERVERS.items()
        }
        if cores > 1 and case != "batch":
            found["speed-up"][case] = _speed_up(remote, shape, case)
    if name in _ATTENTION_SHAPES:
        found["attention"] = [
            remote.call(steps.attention_nanoseconds, tokens, _LONG_CONTEXT, 64, shape.config)
            for tokens in (1, 4)
        ]
    return found


def _step(remote: ours.Remote, shape: Shape, threads: int, repeats: int) -> _Step:
    (look_up, *layers), head = remote.call(steps.on_virtual_threads, threads, repeats)
    return _Step(layers, [look_up, *head], shape.layers / shape.config["num_hidden_layers"])


def _speed_up(remote: ours.Remote, shape: Shape, case: str) -> dict[str, float]:
    """From one thread to two: by the model, with this machine's bandwidth, and by the clock."""
    repeats = _REPEATS[case] // 3

    def seconds(count: int, bandwidth: float) -> tuple[float, float]:
        step = _step(remote, shape, count, repeats)
        here = projection.Server(count, bandwidth, projection.MIB, 32 * projection.MIB, 0.2e-6)
        layers, head = remote.call(steps.on_real_threads, count, repeats)
        return step.seconds_on(here), step.rounds * layers + head

    # The machine's speed drifts, so one thread and two take turns.
    bandwidths = (remote.call(Engine.limits).read_bandwidth for _ in range(_ROUNDS))
    ratios = [np.divide(seconds(1, each), seconds(2, each)) for each in bandwidths]
    predicted, measured = np.median(ratios, axis=0).tolist()
    return {"predicted": predicted, "measured": measured}
