"""Normalization over the last dimension, computed in float32 and rounded once."""

import torch

from cpu_backend.kernels import native, pointwise
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import as_rows, torch_op, with_unit_stride


@torch_op("rms_norm")
def rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    out = x.new_empty(x.shape)
    native.launch(norm_op("rms_norm", out, with_unit_stride(x), weight, None, eps))
    return out


@torch_op("add_rms_norm")
def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor | None, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm of x + residual, and that sum."""
    out, total = x.new_empty(x.shape), x.new_empty(x.shape)
    native.launch(
        pointwise.op("add", total, x, residual), norm_op("rms_norm", out, total, weight, None, eps)
    )
    return out, total


@torch_op("layer_norm")
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    out = x.new_empty(x.shape)
    native.launch(norm_op("layer_norm", out, with_unit_stride(x), weight, bias, eps))
    return out


def norm_op(
    name: str,
    out: torch.Tensor,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    eps: float,
) -> Op:
    return Op(name, (as_rows(out), as_rows(x), weight, bias), floats=(eps,))
