"""`vllm bench serve` against the offline rate on the same workload: what the HTTP server costs."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from statistics import harmonic_mean, median
from typing import Any

from benchmarks import ours
from benchmarks.machine import COMMANDS
from benchmarks.server import serve
from benchmarks.workspace import LARGE_MODEL, BenchmarkError, run, say, verdict
from cpu_backend.cli.bench_table import spread, table
from cpu_backend.plugin.benchmark import Engine, Workload

CONCURRENCIES = (1, 16)
PROMPT_TOKENS, NEW_TOKENS = 16, 64
TARGET = 0.9


def _served(model: str, port: int, concurrency: int, waves: int, seed: int) -> float:
    requests = concurrency * waves
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "--model": model,
            "--host": "127.0.0.1",
            "--port": port,
            "--dataset-name": "random",
            "--random-input-len": PROMPT_TOKENS,
            "--random-output-len": NEW_TOKENS,
            "--num-prompts": requests,
            "--max-concurrency": concurrency,
            "--temperature": 0,
            "--seed": seed,
            "--result-dir": folder,
        }
        words = [f"{flag}={value}" for flag, value in flags.items()]
        run(COMMANDS / "vllm", "bench", "serve", *words, "--ignore-eos", "--save-result")
        result = json.loads(next(Path(folder).glob("*.json")).read_text())
    if result["total_output_tokens"] != requests * NEW_TOKENS:
        raise BenchmarkError(
            f"The server generated {result['total_output_tokens']} of {requests * NEW_TOKENS} "
            "tokens; its log is above."
        )
    return result["output_throughput"]


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or LARGE_MODEL
    rows = []
    for weight_format in options.formats:
        flags = ours.FORMATS[weight_format]
        with ours.start(model, flags) as remote, serve(model, flags) as server:
            for streams in CONCURRENCIES:
                workload = Workload(streams, PROMPT_TOKENS, NEW_TOKENS - 1)
                waves = options.waves * (4 if streams == 1 else 1)
                offline, served = [], []
                for number in range(options.rounds):
                    seed = 100 * streams + number
                    served.append(_served(model, server.port, streams, waves, seed))
                    each = [remote.call(Engine.throughput, workload) for _ in range(waves)]
                    offline.append(harmonic_mean(each))
                    say(f"{streams} at once: served {served[-1]:.1f}, offline {offline[-1]:.1f}")
                case = {"format": weight_format, "concurrency": streams}
                rows.append(case | {"served": served, "offline": offline})
    return {"model": model, "rows": rows}


def _cells(row: dict[str, Any]) -> list[str]:
    ratio = median(row["served"]) / median(row["offline"])
    speeds = [spread(row["served"]), spread(row["offline"]), f"{ratio:.2f}"]
    return [row["format"], str(row["concurrency"]), *speeds, str(TARGET), verdict(ratio >= TARGET)]


def render(report: dict[str, Any]) -> str:
    header = [report["model"], "concurrency", "served tokens/s", "offline", "ratio", "target", ""]
    return table(header, [_cells(row) for row in report["rows"]])
