"""Weights that are already quantized, and their packing with no value changed.

A coded weight is an int64 that holds all it takes to read it: from the top, a float32 scale, a
spare byte, its Code, its zero point and its code. So a matrix of them can be cut, joined and
reordered like any other. 0 is a weight of 0 that fits anywhere.
"""

import math
from enum import IntEnum

import torch

from cpu_backend.kernels import linear, native
from cpu_backend.kernels.formats import GROUPS, Format, Kind
from cpu_backend.kernels.native import Op

_ROWS_AT_ONCE = 256


class Code(IntEnum):
    """A weight is scale * (code - zero point), both unsigned; or scale * code, in float8_e4m3fn."""

    FOUR_BITS = 1
    EIGHT_BITS = 2
    FLOAT8 = 3


def grids(code: Code, scales: torch.Tensor, zeros: torch.Tensor | int = 0) -> torch.Tensor:
    """Coded weights to which only their codes must still be added."""
    return scales.float().view(torch.int32).long() << 32 | code << 16 | zeros << 8


def values(coded: torch.Tensor) -> torch.Tensor:
    """In float32."""
    scales = (coded >> 32).int().view(torch.float32)
    codes, zeros = coded.to(torch.uint8), (coded >> 8).to(torch.uint8)
    floats = (coded >> 16).to(torch.uint8) == Code.FLOAT8
    integers = codes.float() - zeros
    return scales * torch.where(floats, codes.view(torch.float8_e4m3fn).float(), integers)


def add_values(coded: torch.Tensor, to: torch.Tensor) -> None:
    """As `to += values(coded)` for contiguous tensors, in little memory."""
    parts = (each.view(-1, each.shape[-1]).split(_ROWS_AT_ONCE) for each in (coded, to))
    for source, target in zip(*parts, strict=True):
        target += values(source)


def pack(coded: torch.Tensor) -> linear.PackedWeight | None:
    """Of a matrix or a stack. None if no format holds it in less than 16 bits a weight."""
    matrices = coded if coded.ndim == 3 else coded[None]
    codes = {Code(each) for each in (matrices[..., 0] >> 16 & 0xFF).unique().tolist() if each}
    if not codes or (Code.FLOAT8 in codes and len(codes) > 1):
        return None
    groups = [_groups_of(matrix) for matrix in matrices]
    form = _smallest_format(max(codes), groups)
    if form is None:
        return None
    packed = linear.allocate(form, coded.shape)
    for data, matrix, group_of in zip(packed.stack(), matrices, groups, strict=True):
        order = _order(group_of, form) if form.slots else None
        native.launch(Op("repack", (data, matrix, order), packed.matrix))
    return packed


def _groups_of(matrix: torch.Tensor) -> torch.Tensor:
    """A number for each input, equal for those that share their scales and zero points."""
    hashes = torch.empty(matrix.shape[1], dtype=torch.int64)
    native.launch(Op("hash_inputs", (hashes, matrix)))
    return hashes.unique(return_inverse=True)[1]


def _smallest_format(code: Code, groups: list[torch.Tensor]) -> Format | None:
    kind = {Code.FOUR_BITS: Kind.GRID4, Code.EIGHT_BITS: Kind.GRID8}.get(code, Kind.FLOAT8)
    sizes = (128,) if kind == Kind.FLOAT8 else GROUPS
    inputs, stack = len(groups[0]), torch.stack(groups)
    edges = (stack[:, 1:] != stack[:, :-1]).any(0).nonzero().flatten() + 1
    formats = [Format(kind, size) for size in sizes if not (edges % size).any()]
    counts = [] if formats else [group_of.bincount() for group_of in groups]
    formats = formats or [
        Format(kind, size, max(int((each + -each % size).sum()) for each in counts))
        for size in sizes
    ]

    def bits(form: Format) -> float:
        size = math.ceil((form.slots or inputs) / form.group)
        return size * (32 + form.group * (4 if kind == Kind.GRID4 else 8)) / inputs

    best = min(formats, key=bits)
    return best if bits(best) < 16 or not best.slots else None


def _order(group_of: torch.Tensor, form: Format) -> torch.Tensor:
    """The input in each slot, or -1. Every group starts at a multiple of the format's."""
    counts, inputs = group_of.bincount(), group_of.argsort(stable=True)
    gaps = -counts % form.group
    order = torch.full((form.slots,), -1, dtype=torch.int32)
    order[torch.arange(len(inputs)) + (gaps.cumsum(0) - gaps)[group_of[inputs]]] = inputs.int()
    return order
