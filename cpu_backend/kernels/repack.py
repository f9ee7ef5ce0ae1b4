"""Packs weights that are already quantized, with no value changed.

They stay where the checkpoint has them until they are packed, and are then unpacked a band of rows
at a time. So repacking needs little memory beyond its result.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch

from cpu_backend.kernels import formats, linear, native
from cpu_backend.kernels.formats import Format, Kind, Segment
from cpu_backend.kernels.native import Op

_WEIGHTS_IN_A_BAND = 1 << 22
# Each segment is a product of its own. A matrix that would need more is held as plain values.
_MOST_SEGMENTS = 8
_SOURCE_SHIFT = 32

NO_SOURCE = -1
"""In a row index: this row is not quantized."""


@dataclass(frozen=True, eq=False)
class Blocks:
    """A quantized matrix [outputs, inputs]: blocks of codes, each with a scale and a zero point.

    A weight is scale * (code - zero point), both unsigned. For FLOAT8 it is scale * code.
    """

    name: str
    kind: Kind
    read_codes: Callable[[torch.Tensor], torch.Tensor]
    """Gives the codes of some rows, as uint8 [rows, inputs]."""
    scales: torch.Tensor
    zeros: torch.Tensor
    """uint8. Like `scales`, it is [groups of outputs, groups of inputs]."""
    output_groups: torch.Tensor
    input_groups: torch.Tensor
    """The group of each input. With act-order, a group's inputs are not neighbours."""

    def cut(self, inputs: slice) -> Self:
        """Some of the inputs. A block that is cut through keeps its scale."""
        return replace(
            self,
            read_codes=lambda rows: self.read_codes(rows)[:, inputs],
            input_groups=self.input_groups[inputs],
        )

    def grids(self, rows: torch.Tensor, inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 scales and the zero points of these weights, each as [rows, inputs]."""
        bands, groups = self.output_groups[rows], self.input_groups[inputs]
        scales, zeros = (
            each.index_select(0, bands).index_select(1, groups)
            for each in (self.scales, self.zeros)
        )
        return scales.float(), zeros

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        scales, zeros = self.grids(rows, torch.arange(len(self.input_groups)))
        codes = self.read_codes(rows)
        if self.kind == formats.FLOAT8:
            return scales * codes.view(torch.float8_e4m3fn).float()
        return scales * (codes.float() - zeros)


def renumbered(index: torch.Tensor, earlier_sources: int) -> torch.Tensor:
    """A row index, for a list that has so many other sources before its own.

    A row index is an int64 tensor. For each row of a matrix, it holds the number of a source in a
    list of Blocks, shifted left by 32, plus the number of a row in that source.
    """
    return index + (earlier_sources << _SOURCE_SHIFT)


def sources_of(index: torch.Tensor) -> torch.Tensor:
    return index >> _SOURCE_SHIFT


def dequantize(sources: Sequence[Blocks], index: torch.Tensor, out: torch.Tensor) -> None:
    """Writes the rows of `out` for which the one-dimensional `index` has a source."""
    for first, source, rows in _bands(sources, index):
        out[first : first + len(rows)] = source.values(rows)


def pack(
    sources: Sequence[Blocks], index: torch.Tensor, plain: torch.Tensor
) -> linear.PackedWeight:
    """Packs a matrix or a stack, whose rows without a source are in `plain`.

    Rows that no format holds in less than 16 bits a weight are dequantized into `plain` first.
    """
    index = index.view(-1, plain.shape[-2])
    packed = linear.allocate(_segments(sources, index, Format.of(plain.dtype, None)), plain.shape)
    for (form, _), part in zip(packed.segments, packed.parts(), strict=True):
        if form.is_quantized:
            for data, own in zip(part.stack, index[:, part.rows], strict=True):
                _repack(data, part.matrix, form, sources, own)
        else:
            for own, matrix in zip(index, plain.view(*index.shape, -1), strict=True):
                dequantize(sources, own[part.rows], matrix[part.rows])
            linear.pack_part(part, plain)
    return packed


def _bands(
    sources: Sequence[Blocks], index: torch.Tensor
) -> Iterator[tuple[int, Blocks, torch.Tensor]]:
    """Runs of rows from one source: where each starts in `index`, its source, and its rows."""
    numbers, counts = sources_of(index).unique_consecutive(return_counts=True)
    first = 0
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        if number != NO_SOURCE:
            source, rows = sources[number], renumbered(index[first : first + count], -number)
            height = max(_WEIGHTS_IN_A_BAND // len(source.input_groups), 1)
            for start in range(0, count, height):
                yield first + start, source, rows[start : start + height]
        first += count


def _repack(
    data: torch.Tensor,
    matrix: tuple[int, int, int],
    form: Format,
    sources: Sequence[Blocks],
    index: torch.Tensor,
) -> None:
    """All sources of one segment group their inputs alike."""
    input_groups = sources[int(sources_of(index[0]))].input_groups
    order = _order(input_groups, form) if form.slots else None
    inputs = torch.arange(len(input_groups)) if order is None else order.clamp(min=0)
    for first, source, rows in _bands(sources, index):
        codes = source.read_codes(rows).contiguous()
        scales, zeros = source.grids(rows, inputs[:: form.group])
        native.launch(Op("repack", (data, codes, scales, zeros, order), (*matrix, first)))


def _segments(sources: Sequence[Blocks], index: torch.Tensor, plain: Format) -> list[Segment]:
    """Cuts the outputs wherever any matrix of the stack changes its kind of code or its groups."""
    classes: dict[object, int] = {}
    keys = [(source.kind, source.input_groups.numpy().tobytes()) for source in sources]
    numbers = [classes.setdefault(key, len(classes)) for key in keys]
    by_row = torch.tensor([*numbers, NO_SOURCE])[sources_of(index)]
    changes = (by_row[:, 1:] != by_row[:, :-1]).any(0).nonzero().flatten() + 1
    if len(changes) >= _MOST_SEGMENTS:
        return [Segment(plain, index.shape[1])]
    segments = []
    for start, stop in pairwise([0, *changes.tolist(), index.shape[1]]):
        used = sources_of(index[:, start]).unique().tolist()
        form = None if NO_SOURCE in used else _smallest_format([sources[n] for n in used])
        segments.append(Segment(form or plain, stop - start))
    return segments


def _smallest_format(sources: list[Blocks]) -> Format | None:
    """For one segment of each matrix in a stack. None if none takes less than 16 bits a weight."""
    kinds = {source.kind for source in sources}
    if formats.FLOAT8 in kinds and len(kinds) > 1:
        return None
    kind = max(kinds, key=lambda each: each.bits)
    groups = torch.stack([source.input_groups for source in sources])
    edges = (groups[:, 1:] != groups[:, :-1]).any(0).nonzero().flatten() + 1
    candidates = [Format(kind, size) for size in kind.groups if not (edges % size).any()]
    if not candidates:  # The inputs must be sorted, and each group padded to a whole size.
        counts = [each.bincount() for each in groups]
        candidates = [
            Format(kind, size, max(int((each + -each % size).sum()) for each in counts))
            for size in kind.groups
        ]

    def bits(form: Format) -> float:
        blocks = math.ceil((form.slots or groups.shape[1]) / form.group)
        return blocks * (32 + form.group * kind.bits) / groups.shape[1]

    best = min(candidates, key=bits)
    return best if bits(best) < 16 or not best.slots else None


def _order(input_groups: torch.Tensor, form: Format) -> torch.Tensor:
    """The input in each slot, or -1. Every group starts at a multiple of the format's."""
    counts, inputs = input_groups.bincount(), input_groups.argsort(stable=True)
    gaps = -counts % form.group
    slots = torch.arange(len(inputs)) + (gaps.cumsum(0) - gaps)[input_groups[inputs]]
    order = torch.full((form.slots,), -1, dtype=torch.int32)
    order[slots] = inputs.int()
    return order
