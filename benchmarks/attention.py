"""Attention over a long context against the release's, with the default cache and with int8."""

import sys
from argparse import Namespace
from functools import partial
from typing import Any

from benchmarks import contest, installation, ours, release_build
from benchmarks.random_models import random_model
from benchmarks.targets import LEAST_GAIN

CONTEXT = 16384
TARGETS = {"auto": LEAST_GAIN, "int8_per_token_head": 1.5}
# Tokens that follow the context in one step, and the steps.
CASES = {"prefill": (256, 1), "decode": (1, 48)}


def measure(options: Namespace) -> dict[str, Any]:
    model, rows = options.model or str(random_model("grouped-heads")), []
    for dtype, target in TARGETS.items():
        flags = [*ours.FORMATS[options.formats[0]], f"--kv-cache-dtype={dtype}"]
        flags += [f"--max-model-len={CONTEXT + 512}", "--kv-cache-memory-bytes=1G"]
        with (
            installation.start(sys.executable, model, flags) as mine,
            installation.start(release_build.python(), model, flags) as theirs,
        ):
            for case in CASES:
                sides = (partial(_rate, call, case) for call in (mine, theirs))
                name = f"tokens/s of attention alone, {case} after {CONTEXT}, {dtype}: the release"
                rows.append(contest.hold(name, target, options.rounds, *sides))
    return {"rows": rows}


def _rate(call: installation.Call, case: str, _: int) -> float:
    tokens, steps = CASES[case]
    return tokens * steps / call("attention_seconds", CONTEXT, tokens, steps)
