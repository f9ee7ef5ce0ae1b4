"""Streams and short requests while a long prompt is read, against the release."""

import os
import threading
import time
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import ours, release_build
from benchmarks.server import Server, listening, random_prompt, serve
from benchmarks.targets import LONG
from benchmarks.workspace import LARGE_MODEL, say

STREAMS, SHORT_PROMPT = 4, 8
_BATCH = {"requests": 16, "prompt": 256, "output": 32}
_PAUSE_SECONDS = 2
# Each figure, the most or least that it may be of the release's, and whether less is better.
_FIGURES = {
    "gap": ("seconds, 99th percentile of the streams' gaps", 0.25, True),
    "long": ("seconds to the long prompt's first token, beside streams", 1.25, True),
    "short": ("seconds to a short request's first token, beside both", None, True),
    "steps": ("steps that end meanwhile, at the most", None, True),
    "alone": ("tokens/s of the long prompt, with no streams", 0.97, False),
    "batch": ("tokens/s of a batch that is not streamed", 0.97, False),
}


def _first_token(server: Server, model: str, tokens: int) -> tuple[float, float]:
    began = time.monotonic()
    return began, min(server.arrivals(model, random_prompt(tokens), 1))[0]


def _beside_streams(server: Server, model: str) -> dict[str, float]:
    done = threading.Event()

    def stream(number: int) -> list[float]:
        moments = []
        for moment, _ in server.arrivals(model, random_prompt(SHORT_PROMPT), 2000):
            moments.append(moment)
            if done.is_set():
                break
        return moments

    with ThreadPoolExecutor(STREAMS + 1) as pool:
        streams = pool.map(stream, range(STREAMS))
        shorts: list[tuple[float, float]] = []
        try:
            time.sleep(_PAUSE_SECONDS)
            reading = pool.submit(_first_token, server, model, LONG.prompt_tokens)
            time.sleep(_PAUSE_SECONDS)
            while not shorts or not reading.done():
                shorts.append(_first_token(server, model, SHORT_PROMPT))
                time.sleep(_PAUSE_SECONDS)
            began, ended = reading.result()
        finally:
            done.set()
        moments = list(streams)
    gaps = [b - a for each in moments for a, b in pairwise(each) if b > began and a < ended]
    # A stream gets a token from each step. Those of one step reach their clients almost together.
    steps = [1 + sum(sent < m < got - 0.02 for m in moments[0]) for sent, got in shorts]
    return {
        "gap": float(np.percentile(gaps, 99)),
        "long": ended - began,
        "short": max(got - sent for sent, got in shorts),
        "steps": max(steps),
    }


def _without_streams(server: Server, model: str) -> dict[str, float]:
    began, ended = _first_token(server, model, LONG.prompt_tokens)
    prompts = [random_prompt(_BATCH["prompt"]) for _ in range(_BATCH["requests"])]
    body = {"model": model, "prompt": prompts, "max_tokens": _BATCH["output"], "ignore_eos": True}
    tokens = server.post("/v1/completions", body)["usage"]["total_tokens"]
    batch = tokens / (time.monotonic() - ended)
    return {"alone": LONG.prompt_tokens / (ended - began), "batch": batch}


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or LARGE_MODEL, []
    release = [str(Path(release_build.python()).with_name("vllm")), "serve", model]
    apart = os.environ | {"PYTHONPATH": "", "PYTHONSAFEPATH": "1"}  # Or it imports this checkout.
    for weight_format in options.formats:
        flags = ours.FORMATS[weight_format]
        samples: dict[str, list[dict[str, float]]] = {"subject": [], "baseline": []}
        with serve(model, flags) as subject, listening([*release, *flags], apart) as baseline:
            for number in range(options.rounds):
                sides = [("subject", subject), ("baseline", baseline)]
                for name, server in sides[:: -1 if number % 2 else 1]:
                    samples[name].append(_beside_streams(server, model))
                    samples[name][-1] |= _without_streams(server, model)
                    say(f"[{number + 1}/{options.rounds}] {name}: {samples[name][-1]}")
        for key, (case, target, is_less) in _FIGURES.items():
            row: dict[str, Any] = {"case": f"{case}, {weight_format}: release", "target": target}
            row |= {name: [each[key] for each in runs] for name, runs in samples.items()}
            rows.append(row | {"less_is_better": is_less})
    return {"model": model, "rows": rows}
