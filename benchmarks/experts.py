"""How fast a mixture of experts reads its active weights in decoding, against the limit."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from benchmarks import contest, ours
from benchmarks.workspace import cached, making, say
from cpu_backend.plugin.workloads import DECODE, Engine

TARGET = 0.7
# The layers of Qwen3-30B-A3B, but fewer of them and of their experts: 2.7 GB. A small vocabulary
# leaves the experts most of the traffic.
_SIZES = {
    "vocab_size": 4096,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_hidden_layers": 4,
    "num_experts": 64,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 1024,
}


def _random_model() -> Path:
    target = cached("random-qwen3-moe", "checkpoint")
    if not target.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        say(f"Making {target}")
        config = AutoConfig.for_model("qwen3_moe", **_SIZES)
        with making(target) as scratch:
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch)
    return target


def measure(options: Namespace) -> dict[str, Any]:
    model = options.model or str(_random_model())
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
