"""Prefill with and without --enable-dbo, on two hosts with a slow link between them."""

import json
import os
import subprocess
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from statistics import median
from typing import Any

from benchmarks import contest, network, ours
from benchmarks.workspace import LARGE_MODEL, BenchmarkError, checkpoint
from cpu_backend.plugin.benchmark import PREFILL
from cpu_backend.plugin.benchmark_start import open_engine

TARGET = 1.15
_FLAGS = ["--tensor-parallel-size=2", "--distributed-executor-backend=external_launcher"]
_FLAGS += [f"--max-num-batched-tokens={PREFILL.prompt_tokens}", "--max-model-len=1024"]


class _Ranks:
    def __init__(self, processes: Sequence[Any]) -> None:
        self._processes = processes
        self.waiting: list[float] = []

    def prefill(self, _: int) -> float:
        for process in self._processes:
            print(file=process.stdin, flush=True)
        answers = [process.stdout.readline() for process in self._processes]
        if not all(answers):
            raise BenchmarkError("A rank has ended; its log is above.")
        seconds = json.loads(answers[0])
        total = sum(seconds.values())
        self.waiting.append(sum(s for op, s in seconds.items() if op.endswith("exchange")) / total)
        return PREFILL.prompt_tokens / total


@contextmanager
def _ranks(hosts: Sequence[network.Host], port: int, arguments: Sequence[str]) -> Iterator[_Ranks]:
    launch = f"MASTER_ADDR={hosts[0].address} MASTER_PORT={port} WORLD_SIZE=2 LOCAL_RANK=0"
    launch += " LOCAL_WORLD_SIZE=1 VLLM_ENABLE_V1_MULTIPROCESSING=0"
    program = [sys.executable, "-m", __name__, *arguments]
    with ExitStack() as cleanup:
        processes = []
        for rank, host in enumerate(hosts):
            command = host.command(*launch.split(), f"RANK={rank}", *program)
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes.append(cleanup.enter_context(process))
            cleanup.callback(process.terminate)
        yield _Ranks(processes)


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or LARGE_MODEL, []
    for weight_format in options.formats:
        arguments = [str(checkpoint(model)), *ours.FORMATS[weight_format], *_FLAGS]
        with (
            network.two_hosts(options.delay) as hosts,
            _ranks(hosts, 29500, [*arguments, "--enable-dbo"]) as split,
            _ranks(hosts, 29501, arguments) as whole,
        ):
            case = f"prefill tokens/s with overlap, {weight_format}: without"
            row = contest.hold(case, TARGET, options.rounds, split.prefill, whole.prefill)
        waiting = f"{median(whole.waiting[1:]):.0%} of the prefill without overlap"
        rows.append(row | {"note": f"With {options.delay} ms each way, waiting is {waiting}."})
    return {"model": model, "rows": rows}


def _be_a_rank(model: str, *flags: str) -> None:
    """Answers each line of input with the seconds that each op took in one prefill."""
    with open(os.dup(1), "w") as answers, open_engine(model, flags) as engine:
        for _ in sys.stdin:
            print(json.dumps(engine.profile(PREFILL)), file=answers, flush=True)


if __name__ == "__main__":
    _be_a_rank(*sys.argv[1:])
