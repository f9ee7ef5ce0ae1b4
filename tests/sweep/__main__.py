"""Runs a small model of each architecture against transformers, and prints a Markdown table."""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import vllm.model_executor.models.transformers  # Once, for all the processes that are forked.
import vllm.plugins

import cpu_backend.plugin.worker  # noqa: F401
from tests.sweep import cases, table
from tests.sweep.compare import compare
from tests.sweep.table import Outcome

_MOST_SECONDS = 300


def _run(name, folder, cpu, compiled):
    os.sched_setaffinity(0, {cpu})
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ.update(CPU_BACKEND_CACHE_SIZE="0", VLLM_CACHE_ROOT=str(folder / "vllm"))
    with tempfile.TemporaryDirectory(dir=folder) as model:
        (folder / "outcome").write_text(json.dumps(compare(name, Path(model), compiled)))
    os._exit(0)


def sweep(names, logs, compiled):
    """Each has a process and a CPU of its own, so that a crash is one more result."""
    waiting, idle, running, outcomes = list(names), list(os.sched_getaffinity(0)), {}, {}
    while waiting or running:
        while waiting and idle:
            name, cpu = waiting.pop(0), idle.pop()
            (folder := logs / name).mkdir(parents=True, exist_ok=True)
            (folder / "outcome").write_text(json.dumps(Outcome("CRASHES", "its process died")))
            process = multiprocessing.Process(target=_run, args=(name, folder, cpu, compiled))
            process.start()
            running[process.sentinel] = process, name, cpu
        for sentinel in wait(list(running), _MOST_SECONDS) or list(running):
            process, name, cpu = running.pop(sentinel)
            process.kill()
            process.join()
            idle.append(cpu)
            outcomes[name] = Outcome(*json.loads((logs / name / "outcome").read_text()))
            print(name, *outcomes[name], sep=" | ", file=sys.stderr, flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(prog="scripts/sweep.sh", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help="as in config.json")
    parser.add_argument("--write", action="store_true", help="put the results into docs/models.md")
    parser.add_argument("--inductor", action="store_true", help="compile, in place of replay")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep each engine's log there")
    options = parser.parse_args()
    if options.write and options.inductor:
        parser.error("--write is for the plain sweep. Remove --inductor.")
    vllm.plugins.load_general_plugins()
    every, expected = cases.names(), table.read()
    with tempfile.TemporaryDirectory() as scratch:
        outcomes = sweep(options.names or every, options.logs or Path(scratch), options.inductor)
    print(table.render(outcomes))
    if options.write:
        table.write({name: each for name, each in (expected | outcomes).items() if name in every})
    worse = [
        name
        for name, outcome in outcomes.items()
        if table.is_worse(outcome, None if options.inductor else expected.get(name))
    ]
    if worse:
        sys.exit(f"Failed: {', '.join(worse)}")


if __name__ == "__main__":
    main()
