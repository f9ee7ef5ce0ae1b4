"""Routing for mixtures of experts. The experts themselves are linear.grouped_linear."""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride


@torch_op("route")
def route(
    logits: torch.Tensor,
    count: int,
    renormalize: bool,
    sigmoid: bool = False,
    bias: torch.Tensor | None = None,
    groups: int = 1,
    groups_kept: int = 1,
    scale: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The float32 weights and int32 ids of each row's `count` best experts, best first.

    A score is the softmax, or the `sigmoid`, of the logits. `bias` sways the choice and not the
    weights. Experts are chosen only from the `groups_kept` best of `groups` equal groups.
    """
    weights = logits.new_empty((logits.shape[0], count), dtype=torch.float32)
    ids = logits.new_empty((logits.shape[0], count), dtype=torch.int32)
    ints = (sigmoid, renormalize, groups, groups_kept)
    native.launch(Op("route", (weights, ids, with_unit_stride(logits), bias), ints, (scale,)))
    return weights, ids


@torch_op("clamped_gate")
def clamped_gate(x: torch.Tensor, alpha: float, limit: float) -> torch.Tensor:
    """gpt-oss's activation, of x [rows, chosen, width] in which gate and up values take turns."""
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
    native.launch(Op("clamped_gate", (out, with_unit_stride(x)), (), (alpha, limit)))
    return out


@torch_op("mix")
def mix(results: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """The sum of results [rows, chosen, width], by float32 weights [rows, chosen]."""
    out = results.new_empty((results.shape[0], results.shape[-1]))
    native.launch(Op("mix", (out, results, with_unit_stride(weights))))
    return out
