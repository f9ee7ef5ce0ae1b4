"""Codes with float scales and integer zero points: GPTQ, AWQ, FP8 and their like."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Self, cast

import torch

from cpu_backend.kernels import formats, native
from cpu_backend.kernels.formats import Format
from cpu_backend.kernels.linear import Dimensions
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.repack import Bands, Source, select_columns


@dataclass(frozen=True, eq=False)
class GridBlocks(Source):
    """A weight is scale * (code - zero point), both unsigned. For FLOAT8 it is scale * code."""

    read_codes: Callable[[torch.Tensor], torch.Tensor]
    """Gives the codes of some stored rows, as uint8."""
    scales: torch.Tensor
    zeros: torch.Tensor
    """uint8. Like `scales`, it is [groups of outputs, groups of inputs]."""
    output_groups: torch.Tensor
    column_groups: torch.Tensor
    """The group of each stored column. With act-order, a group's inputs are not neighbours."""

    @property
    def input_groups(self) -> torch.Tensor:
        return self.column_groups[self.columns]

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        codes, scales, zeros = self._read(rows, self.input_groups)
        if self.kind == formats.FLOAT8:
            return scales * codes.view(torch.float8_e4m3fn).float()
        return scales * (codes.float() - zeros)

    def layout(self) -> Hashable:
        return self.kind, self.input_groups.numpy().tobytes()

    def format_with(self, others: Sequence[Self]) -> Format | None:
        kinds = {source.kind for source in (self, *others)}
        if formats.FLOAT8 in kinds and len(kinds) > 1:
            return None
        kind = max(kinds, key=lambda each: each.bits)
        groups = torch.stack([source.input_groups for source in (self, *others)])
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

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        groups = self.input_groups
        order = _order(groups, form) if form.slots else None
        groups = (groups if order is None else groups[order.clamp(min=0)])[:: form.group]
        for first, source, rows in bands:
            parts = cast(GridBlocks, source)._read(rows, groups)
            native.launch(Op("repack", (data, *parts, order), (*matrix, first)))

    def _read(self, rows: torch.Tensor, groups: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The codes of these rows, and the float32 scales and the zero points of these groups."""
        scales, zeros = (
            each.index_select(0, self.output_groups[rows]).index_select(1, groups)
            for each in (self.scales, self.zeros)
        )
        codes = select_columns(self.read_codes(rows), self.columns).contiguous()
        return codes, scales.float(), zeros


def _order(input_groups: torch.Tensor, form: Format) -> torch.Tensor:
    """The input in each slot, or -1. Every group starts at a multiple of the format's."""
    counts, inputs = input_groups.bincount(), input_groups.argsort(stable=True)
    gaps = -counts % form.group
    slots = torch.arange(len(inputs)) + (gaps.cumsum(0) - gaps)[input_groups[inputs]]
    order = torch.full((form.slots,), -1, dtype=torch.int32)
    order[slots] = inputs.int()
    return order
