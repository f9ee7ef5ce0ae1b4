"""Time to the first token, and the gaps in running streams while a long prompt arrives."""

import random
import threading
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks import ours
from benchmarks.server import Server, serve
from benchmarks.targets import LONG
from benchmarks.workspace import LARGE_MODEL
from cpu_backend.cli.bench_table import table

STREAMS, SHORT_PROMPT = 4, 32
_QUIET_SECONDS = 5


def _arrivals(server: Server, model: str, prompt_tokens: int, most: int) -> Iterator[float]:
    """When each token came. With log-probabilities, even one with no text has a chunk."""
    options: dict[str, Any] = {"max_tokens": most, "temperature": 0, "logprobs": 0}
    options["prompt"] = random.choices(range(100, 10000), k=prompt_tokens)
    with server.client() as client:
        extra = {"ignore_eos": True}
        with client.completions.create(model=model, stream=True, extra_body=extra, **options) as s:
            yield from (time.monotonic() for _ in s)


def _first_token(server: Server, model: str, prompt_tokens: int) -> float:
    began = time.monotonic()
    return min(_arrivals(server, model, prompt_tokens, 1)) - began


def _row(server: Server, model: str) -> dict[str, Any]:
    done = threading.Event()

    def stream(_: int) -> list[float]:
        moments = []
        for moment in _arrivals(server, model, SHORT_PROMPT, 2000):
            moments.append(moment)
            if done.is_set():
                break
        return moments

    row: dict[str, Any] = {"idle": [_first_token(server, model, SHORT_PROMPT) for _ in range(5)]}
    with ThreadPoolExecutor(STREAMS) as pool:
        streams = pool.map(stream, range(STREAMS))
        try:
            time.sleep(_QUIET_SECONDS)
            arrival = time.monotonic()
            row["long"] = _first_token(server, model, LONG.prompt_tokens)
        finally:
            done.set()
        gaps = [pair for moments in streams for pair in pairwise(moments)]
    row["quiet"] = [end - start for start, end in gaps if end < arrival]
    row["busy"] = [end - start for start, end in gaps if arrival <= end < arrival + row["long"]]
    return row


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or LARGE_MODEL, []
    for weight_format in options.formats:
        for size in options.step_sizes:
            flags = [] if size == "auto" else [f"--max-num-batched-tokens={size}"]
            with serve(model, [*ours.FORMATS[weight_format], *flags]) as server:
                rows.append({"case": f"{weight_format}, step size {size}"} | _row(server, model))
    return {"model": model, "rows": rows}


def render(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        gaps = [*np.percentile(row["quiet"], [50, 99]), *np.percentile(row["busy"], [50, 99])]
        return [row["case"], *(f"{x:.2f}" for x in (np.median(row["idle"]), row["long"], *gaps))]

    firsts = [f"first of {SHORT_PROMPT}, idle", f"first of {LONG.prompt_tokens}"]
    header = [f"{report['model']}, seconds", *firsts, "gap before", "p99", "gap meanwhile", "p99"]
    return table(header, [cells(row) for row in report["rows"]])
