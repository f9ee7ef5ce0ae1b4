"""A GGUF model's rotary embedding, as the `rope_parameters` of transformers."""

import math
from typing import Any

import numpy as np

from cpu_backend.errors import Refusal
from cpu_backend.plugin.loader.gguf.reader import Model

TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""The settings that a file keeps among its weights."""

_YARN = {
    "attention_factor": "yarn_attn_factor",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "truncate": "yarn_truncate",
}
_LLAMA3_CONTEXT = 8192


def parameters(model: Model, head_size: int) -> dict[str, Any]:
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": model.get(".rope.freq_base", 1e4)}
    if (rotated := model.get(".rope.dimension_count", head_size)) != head_size:
        rope["partial_rotary_factor"] = rotated / head_size
    kind = model.get(".rope.scaling.type", "linear")
    factor = model.get(".rope.scaling.factor", model.get(".rope.scale_linear", 0))
    original = model.get(".rope.scaling.original_context_length", None)
    frequencies, long, short = map(model.tensors.get, TENSORS)
    if long and short:
        model.get(".rope.scaling.attn_factor", None)  # It follows from the two lengths.
        factors = {"long_factor": long.values().tolist(), "short_factor": short.values().tolist()}
        return (
            rope | factors | {"rope_type": "longrope", "original_max_position_embeddings": original}
        )
    if kind == "yarn" and not frequencies:
        stated = {name: model.get(f".rope.scaling.{key}", None) for name, key in _YARN.items()}
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        return rope | {name: value for name, value in stated.items() if value is not None}
    is_scaled = kind != "none" and factor not in (0, 1)
    if kind not in ("none", "linear") or long or short or (frequencies and is_scaled):
        raise _unknown(model, f"the scaling {kind}")
    if frequencies:
        return rope | _from_divisors(model, frequencies.values(), rope["rope_theta"])
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _from_divisors(model: Model, divisors: np.ndarray, base: float) -> dict[str, Any]:
    """A file has only what each frequency is divided by. Finds the settings that give that."""
    factor, kept = float(divisors.max()), int((divisors == 1).sum())
    if kept == len(divisors):
        return {}
    if (divisors[kept:] > 1e20).all():  # The other frequencies are zero.
        return {"rope_type": "proportional", "partial_rotary_factor": kept / len(divisors)}
    # Llama 3 blends between the two ends by the number of turns that fit its first context.
    turns = (
        _LLAMA3_CONTEXT / (2 * math.pi) * base ** -np.linspace(0, 1, len(divisors), endpoint=False)
    )
    blend = (1 / divisors.astype(float) - 1 / factor) / (1 - 1 / factor)
    candidates, between = [(1.0, 4.0)], (divisors > 1) & (divisors < factor)
    if between.sum() > 1:
        width, low = np.polyfit(blend[between], turns[between], 1).tolist()
        candidates.append((low, low + width))
    for low, high in candidates:
        if np.allclose(((turns - low) / (high - low)).clip(0, 1), blend, atol=1e-5):
            settings = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
            return settings | {
                "rope_type": "llama3",
                "original_max_position_embeddings": _LLAMA3_CONTEXT,
            }
    raise _unknown(model, TENSORS[0])


def _unknown(model: Model, what: str) -> Refusal:
    return Refusal(
        f"{model.name} has a rotary embedding with {what}, of a form that cpu-backend does not "
        "know. Use the checkpoint that it was converted from."
    )
