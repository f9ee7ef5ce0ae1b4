"""A long prompt's first token after a restart, with the prefix cache on disk."""

import os
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import ours
from benchmarks.server import Server, random_prompt, serve
from benchmarks.targets import LONG
from benchmarks.workspace import LARGE_MODEL, BenchmarkError, empty_store
from cpu_backend.host.settings import PREFIX_CACHE_SIZE

TARGET = 1 / 20


def _ask(server: Server, model: str, prompt: list[int]) -> tuple[float, list[float]]:
    list(server.arrivals(model, random_prompt(8), 1))  # The first request of all is slower.
    began = time.monotonic()
    moments, logprobs = zip(*server.arrivals(model, prompt, 16), strict=True)
    return moments[0] - began, list(logprobs)


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or LARGE_MODEL, []
    for weight_format in options.formats:
        seconds: dict[str, list[float]] = {"first": [], "restart": [], "reboot": []}
        with empty_store() as folder:
            os.environ[PREFIX_CACHE_SIZE] = "8GiB"
            for _ in range(options.rounds):
                prompt, answers = random_prompt(LONG.prompt_tokens), []
                for case, samples in seconds.items():
                    if case == "reboot":
                        _drop_from_page_cache(folder / "prefixes")
                    with serve(model, ours.FORMATS[weight_format]) as server:
                        taken, answer = _ask(server, model, prompt)
                    samples.append(taken)
                    answers.append(answer)
                if any(answer != answers[0] for answer in answers):
                    raise BenchmarkError(f"The log-probabilities differ: {answers}")
        for case, text, target in (
            ("restart", "after a restart", TARGET),
            ("reboot", "the same, out of the page cache", None),
        ):
            row: dict[str, Any] = {
                "case": f"seconds {text}, {weight_format}: the first time",
                "target": target,
            }
            row |= {"subject": seconds[case], "baseline": seconds["first"]}
            rows.append(row | {"less_is_better": True})
        rows[-1]["note"] = "All log-probabilities were equal."
    return {"model": model, "rows": rows}
