"""Time and memory at ten times the streams, and at ten times the context."""

import time
from argparse import Namespace
from statistics import median
from typing import Any

from benchmarks import ours
from benchmarks.workspace import SMALL_MODEL, verdict
from cpu_backend.cli.bench_table import table
from cpu_backend.plugin.benchmark import Engine, Workload

_PROMPT, _STEPS, _ROUNDS = 64, 32, 3


def _context(engine: Engine) -> int:
    return engine.llm.model_config.max_model_len


def _work(engine: Engine, workload: Workload) -> float:
    """Multiply-adds. Those of attention grow with the square of the context."""
    model, weights = engine.llm.model_config, engine.weights()
    tokens = workload.prompt_tokens + workload.steps
    config = model.hf_text_config
    attention = config.num_hidden_layers * config.num_attention_heads * model.get_head_size()
    heads = (workload.steps + 1) * weights.head_multiply_adds
    body = tokens * (weights.multiply_adds - weights.head_multiply_adds + attention * tokens)
    return workload.streams * (body + heads)


def _seconds(engine: Engine, workload: Workload) -> float:
    began = time.perf_counter()
    engine.throughput(workload)
    return time.perf_counter() - began


def _side(model: str, flags: list[str], streams: int, share: float | None) -> dict[str, float]:
    """An engine of its own, since memory that was once used stays resident."""
    with ours.start(model, flags) as remote:

        def resident() -> int:
            return sum(process.memory_info().rss for process in remote.processes)

        prompt = int(remote.call(_context) * share) - _STEPS - 1 if share else _PROMPT
        workload, before = Workload(streams, prompt, _STEPS), resident()
        seconds = [remote.call(_seconds, workload)]
        memory = resident() - before
        seconds += [remote.call(_seconds, workload) for _ in range(_ROUNDS - 1)]
        return {
            "seconds": median(seconds),
            "MB": memory / 1e6,
            "work": remote.call(_work, workload),
        }


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or SMALL_MODEL, []
    cases: dict[str, list[tuple[int, float | None]]] = {
        "16 and 160 streams": [(16, None), (160, None)],
        "a tenth and all of the context": [(1, 0.1), (1, 1.0)],
    }
    for weight_format in options.formats:
        flags = [*ours.FORMATS[weight_format], "--max-num-seqs=160"]
        for case, loads in cases.items():
            sides = [_side(model, flags, *load) for load in loads]
            rows.append({"case": f"{weight_format}, {case}", "sides": sides})
    return {"model": model, "rows": rows}


def render(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        small, large = row["sides"]
        ratio = {name: large[name] / small[name] for name in small}
        return [
            row["case"],
            f"{ratio['work']:.1f}x",
            f"{small['seconds']:.1f} to {large['seconds']:.1f} s, {ratio['seconds']:.1f}x",
            f"{small['MB']:.0f} to {large['MB']:.0f} MB, {ratio['MB']:.1f}x",
            verdict(max(ratio.values()) <= ratio["work"]),
        ]

    header = [report["model"], "work", "time", "added memory", ""]
    return table(header, [cells(row) for row in report["rows"]])
