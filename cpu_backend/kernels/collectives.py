"""Collectives among the ranks of one host, through a segment of memory that they all map.

Every rank must make the same calls in the same order. Floats are summed in float32 and in the
order of the ranks, so all get the same bits.
"""

from typing import NamedTuple

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride


class Segment(NamedTuple):
    """One rank's view. `memory` is segment_bytes(ranks) bytes that start as zeros."""

    memory: torch.Tensor
    rank: int
    ranks: int

    def abandon(self) -> None:
        """End every wait on the segment, by any rank, now and later, with an error."""
        self.memory.numpy()[:4] = 1


def segment_bytes(ranks: int) -> int | None:
    """Most of them are never touched. None if a segment cannot serve so many ranks."""
    size, most = native.query("segment_size", (ranks,))
    return size if ranks <= most else None


@torch_op("all_reduce")
def all_reduce(x: torch.Tensor, memory: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    out = x.new_empty(x.shape)
    tensors = (_rows(out, -1), _rows(x, -1)[:, None], memory)
    native.launch(Op("reduce_ranks", tensors, (rank, ranks)))
    return out


@torch_op("reduce_scatter")
def reduce_scatter(
    x: torch.Tensor, dim: int, memory: torch.Tensor, rank: int, ranks: int
) -> torch.Tensor:
    """This rank's part, along `dim`, of the sum."""
    shape = list(x.shape)
    if shape[dim] % ranks:
        raise ValueError(f"{ranks} ranks cannot share a dimension of size {shape[dim]}")
    shape[dim] //= ranks
    out = x.new_empty(shape)
    tensors = (_rows(out, dim), _rows(x, dim).unflatten(1, (ranks, -1)), memory)
    native.launch(Op("reduce_ranks", tensors, (rank, ranks)))
    return out


@torch_op("all_gather")
def all_gather(
    x: torch.Tensor, dim: int, memory: torch.Tensor, rank: int, ranks: int
) -> torch.Tensor:
    shape = list(x.shape)
    shape[dim] *= ranks
    out = x.new_empty(shape)
    tensors = (_rows(out, dim).unflatten(1, (ranks, -1)), _rows(x, dim), memory)
    native.launch(Op("gather_ranks", tensors, (rank, ranks)))
    return out


@torch_op("send", mutates=("memory",))
def send(x: torch.Tensor, peer: int, memory: torch.Tensor, rank: int, ranks: int) -> None:
    """Returns once all but the last megabyte has been received."""
    native.launch(Op("send", (_bytes(x.contiguous()), memory), (rank, ranks, peer)))


@torch_op("receive", mutates=("out", "memory"))
def receive(out: torch.Tensor, peer: int, memory: torch.Tensor, rank: int, ranks: int) -> None:
    """`out` must be contiguous, and as large as what was sent."""
    native.launch(Op("receive", (_bytes(out), memory), (rank, ranks, peer)))


def _rows(x: torch.Tensor, dim: int) -> torch.Tensor:
    """As [the dimensions before `dim`, the others]."""
    return with_unit_stride(x[None].flatten(dim % x.ndim + 1).flatten(0, -2))


def _bytes(x: torch.Tensor) -> torch.Tensor:
    return x.view(-1).view(torch.uint8)
