"""Runs a small model of each architecture against transformers, and prints a Markdown table."""

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import vllm.v1.worker.gpu_worker  # noqa: F401  # Once, for all the processes that are forked.

from cpu_backend.errors import Refusal
from tests.engine.support import engine
from tests.models import small
from tests.models.catalogue import ARCHITECTURES, VLLM_OVERRIDES

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"
LEAST_MATCHES, LEAST_FILES = 25, 15


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""
    vllm_file: str = ""
    native: str = ""


def _compare(model_type: str, folder: Path, compiled: bool) -> Outcome:
    with (folder / "log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.environ["CPU_BACKEND_CACHE_SIZE"] = "0"
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "vllm")
    route = {"compilation_config": {"backend": "inductor"}} if compiled else {}
    try:
        model = small.small_model(folder / "model", model_type)
        overrides = VLLM_OVERRIDES.get(model_type, {})
        with engine(model, hf_overrides=overrides, **small.OPTIONS, **route) as llm:
            error, share = float(small.errors_of(llm, model).max()), small.native_share(llm)
            (module,) = llm.apply_model(lambda model: type(model).__module__)
    except Refusal as refusal:
        return Outcome("refused", str(refusal).split(", which")[0].split(", but")[0])
    except Exception as error:
        traceback.print_exc()
        return Outcome("CRASHES", type(error).__name__)
    vllm_file = module.removeprefix("vllm.").removeprefix("model_executor.").split(".")[1]
    verdict = "matches" if error < small.TOLERANCE else "WRONG"
    return Outcome(verdict, f"{error:.0e}", vllm_file, f"{share:.0%}" if share else "eager")


def compare(model_type: str, compiled: bool) -> Outcome:
    """In a process of its own, so that a crash is one more result."""
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, fork) as pool:
        try:
            outcome = pool.submit(_compare, model_type, Path(folder), compiled).result()
        except BrokenProcessPool:
            outcome = Outcome("CRASHES", "its process died")
        if outcome.verdict.isupper():
            print(Path(folder, "log").read_text()[-5000:], file=sys.stderr)
    print(model_type, *outcome, file=sys.stderr, flush=True)
    return outcome


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/sweep.sh", description=__doc__)
    parser.add_argument("types", nargs="*", metavar="MODEL_TYPE", help="transformers' names")
    parser.add_argument("--write", action="store_true", help="put the table into docs/models.md")
    parser.add_argument("--inductor", action="store_true", help="compile, in place of replay")
    options = parser.parse_args()
    if options.write and (options.types or options.inductor):
        parser.error("--write needs the whole, plain sweep. Give it no other arguments.")
    outcomes = {name: compare(name, options.inductor) for name in options.types or ARCHITECTURES}
    files = [each.vllm_file for each in outcomes.values() if each.verdict == "matches"]
    lines = [
        f"On vLLM {version('vllm')}, {len(files)} of {len(outcomes)} match, from "
        f"{len(set(files))} of its model files.",
        "",
        "| Model type | Result | Largest error, or the reason | vLLM's file | Native ops |",
        "|---|---|---|---|---|",
        *(f"| {' | '.join([f'`{name}`', *each])} |" for name, each in outcomes.items()),
    ]
    print(table := "\n".join(lines))
    if options.write:
        MANUAL.write_text(
            re.sub(r"On vLLM \S+, \d+ of .*\n\n(\|.*\n)*", f"{table}\n", MANUAL.read_text())
        )
    if failed := [name for name, each in outcomes.items() if each.verdict.isupper()]:
        sys.exit(f"Failed: {', '.join(failed)}")
    whole = not (options.types or options.inductor)
    if whole and (len(files) < LEAST_MATCHES or len(set(files)) < LEAST_FILES):
        sys.exit(f"Fewer than {LEAST_MATCHES} architectures from {LEAST_FILES} files match.")


if __name__ == "__main__":
    main()
