"""Rotary position embedding."""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op


@torch_op("rotate_", mutates=("x",))
def rotate_(x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, neox: bool) -> None:
    """Rotates the start of each head of x [tokens, heads, head size] in place.

    A row of `cos_sin` is a position's cosines and then its sines. With `neox`, an element pairs
    with the one half the rotated width away; without, with its neighbour.
    """
    native.launch(Op("rotary", (x, positions, cos_sin), (int(neox),)))


@torch_op("rotated")
def rotated(
    x: torch.Tensor, positions: torch.Tensor, cos_sin: torch.Tensor, neox: bool
) -> torch.Tensor:
    """For Inductor, which miscompiles a change in place to a slice that starts inside a row."""
    out = x.clone(memory_format=torch.contiguous_format)
    rotate_(out, positions, cos_sin, neox)
    return out
