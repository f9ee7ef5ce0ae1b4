"""The grid of speeds, and the ratios to reach in each cell."""

from dataclasses import dataclass, replace

from benchmarks.workspace import LARGE_MODEL, MOE_MODEL, SMALL_MODEL
from cpu_backend.plugin.benchmark import BATCH, DECODE, PREFILL, Phase, Workload

LONG = Workload(streams=1, prompt_tokens=4096, steps=64)
CASES: dict[str, tuple[Workload, Phase]] = {
    "prefill": (PREFILL, "prefill"),
    "decode": (replace(DECODE, steps=16), "decode"),
    "batch": (BATCH, "decode"),
    "long-prefill": (LONG, "prefill"),
    "long-decode": (LONG, "decode"),
}
GGUF_KINDS = {"16-bit": ("F16", "BF16"), "8-bit": ("Q8_0",), "4-bit": ("Q4_0",)}

LEAST_GAIN = 0.97
# No engine outruns the machine, so a cell that reaches these shares of it passes too.
ENOUGH_BANDWIDTH, ENOUGH_PEAK = 0.9, 0.85


@dataclass(frozen=True)
class Target:
    model: str
    format: str
    case: str
    gain: float
    """Over the release."""
    lead: float
    """Over the best peer."""


def _row(model: str, weight_format: str, *ratios: tuple[float, float]) -> list[Target]:
    cases = zip(("prefill", "decode", "batch"), ratios, strict=True)
    return [Target(model, weight_format, case, *own) for case, own in cases]


TARGETS = (
    *_row(LARGE_MODEL, "16-bit", (1.08, 1.1), (LEAST_GAIN, 1.1), (1.08, 1.1)),
    *_row(LARGE_MODEL, "8-bit", (1.15, 1.25), (LEAST_GAIN, 1.15), (1.15, 1.25)),
    *_row(LARGE_MODEL, "4-bit", (1.2, 1.7), (LEAST_GAIN, 1.15), (1.2, 1.7)),
    *_row("wide", "4-bit", (1.2, 1.3), (LEAST_GAIN, 1.15), (1.2, 1.5)),
    *_row(MOE_MODEL, "4-bit", (1.2, 1.7), (1.15, 1.3), (1.2, 1.5)),
    *_row("hybrid", "4-bit", (1.15, 2.0), (1.1, 1.4), (1.15, 2.0)),
    Target(SMALL_MODEL, "8-bit", "long-prefill", 1.25, 1.8),
    Target(SMALL_MODEL, "8-bit", "long-decode", 1.1, 2.0),
)
