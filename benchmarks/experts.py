"""How fast a mixture of experts reads its active weights in decoding, against the limit."""

from argparse import Namespace
from typing import Any

from benchmarks import contest, ours
from benchmarks.random_models import random_model
from cpu_backend.plugin.benchmark import DECODE, Engine

TARGET = 0.7


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or str(random_model("qwen3-moe"))
    return {"model": model, "rows": [_row(model, each, options.rounds) for each in options.formats]}


def _row(model: str, weight_format: str, rounds: int) -> dict[str, Any]:
    with ours.start(model, ["--skip-tokenizer-init", *ours.FORMATS[weight_format]]) as remote:
        weights = remote.call(Engine.weights)
        row = contest.hold(
            f"GB/s, {weight_format}: read bandwidth",
            TARGET,
            rounds,
            lambda _: remote.call(Engine.run, DECODE)["decode"] * weights.streamed_bytes / 1e9,
            lambda _: remote.call(Engine.limits).read_bandwidth / 1e9,
        )
    sizes = f"{weights.streamed_bytes / 1e9:.2f} of {weights.held_bytes / 1e9:.2f} GB"
    return row | {"note": f"{weight_format}: a token reads {sizes}."}
