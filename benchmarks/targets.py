"""What is compared with llama.cpp, and the ratio to reach. The ratios are for AVX2."""

from dataclasses import dataclass

from benchmarks.workspace import LARGE_MODEL, SMALL_MODEL
from cpu_backend.plugin.benchmark import BATCH, DECODE, PREFILL, Phase, Workload

LONG = Workload(streams=1, prompt_tokens=4096, steps=64)

GGUF_KINDS = {"16-bit": ("F16", "BF16"), "8-bit": ("Q8_0",), "4-bit": ("Q4_0",)}


@dataclass(frozen=True)
class Target:
    model: str
    format: str
    case: str
    workload: Workload
    phase: Phase
    ratio: float
    # No engine decodes faster than memory delivers the weights, so this share of it also passes.
    bandwidth_share: float | None = None
    # A run that lasts under a second is repeated within each round.
    repeats: int = 1


def _large(weight_format: str, prefill: float, decode: float, batch: float) -> list[Target]:
    return [
        Target(LARGE_MODEL, weight_format, "prefill", PREFILL, "prefill", prefill),
        Target(LARGE_MODEL, weight_format, "decode", DECODE, "decode", decode, bandwidth_share=0.9),
        Target(LARGE_MODEL, weight_format, "batch", BATCH, "decode", batch),
    ]


TARGETS = (
    *_large("16-bit", prefill=1.2, decode=1.2, batch=1.25),
    *_large("8-bit", prefill=2.1, decode=1.2, batch=1.9),
    *_large("4-bit", prefill=2.0, decode=1.2, batch=1.8),
    Target(SMALL_MODEL, "4-bit", "small-decode", DECODE, "decode", 1.0, repeats=3),
    Target(SMALL_MODEL, "8-bit", "long-prefill", LONG, "prefill", 1.2),
    Target(SMALL_MODEL, "8-bit", "long-decode", LONG, "decode", 1.2),
)
