"""The codes of `cpu_int8` and `cpu_int4` in plain rows, which are the same for every variant."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.formats import Format, Kind
from cpu_backend.kernels.linear import Dimensions
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.repack import Bands, Source, bit_fields, is_range

_BLOCK, _STRAND = 64, 16


class Codes(NamedTuple):
    """docs/formats.md says what these mean. Each may have a first dimension for a stack."""

    codes: torch.Tensor
    """uint8 [outputs, bytes]. Of two 4-bit values, the first has the low bits."""
    tags: torch.Tensor
    """The same. In 8 bits there are none."""
    scales: torch.Tensor
    """bfloat16 [outputs, groups]"""
    input_scales: torch.Tensor

    @classmethod
    def empty(cls, kind: Kind, shape: Sequence[int], device: str = "cpu") -> Self:
        *stack, outputs, inputs = shape
        width = _round_up(inputs, _BLOCK)
        layouts = (
            ((outputs, width * kind.bits // 8), torch.uint8),
            ((outputs, width // _STRAND // 2 if kind.bits == 4 else 0), torch.uint8),
            ((outputs, math.ceil(inputs / kind.block)), torch.bfloat16),
            ((inputs,), torch.float32),
        )
        return cls(*(torch.empty(*stack, *own, dtype=t, device=device) for own, t in layouts))


@dataclass(frozen=True, eq=False)
class PortableCodes(Source):
    """A rotated group cannot be cut. So a part of one is all of it, with some slots left empty."""

    stored: Codes

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        return self._values_as_packed(self._format(), rows)

    def layout(self) -> Hashable:
        scales = self.stored.input_scales
        return self.kind, scales.numpy().tobytes(), self.columns.numpy().tobytes()

    def format_with(self, others: Sequence[Self]) -> Format | None:
        form = self._format()
        saves_room = form.slots * self.kind.bits < 16 * len(self.columns)
        return form if saves_room and all(each._format() == form for each in others) else None

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        start, stop = self._span()
        order = torch.full((form.slots,), -1, dtype=torch.int32) if form.slots else None
        if order is not None:
            order[self.columns - start] = torch.arange(len(self.columns), dtype=torch.int32)
        group = self.kind.block
        for first, source, rows in bands:
            codes, tags, scales = (each[rows] for each in cast(PortableCodes, source).stored[:3])
            strands = slice(start // _STRAND, stop // _STRAND)
            tensors = (
                data,
                bit_fields(codes, self.kind.bits)[:, start:stop],
                bit_fields(tags, 4)[:, strands] if tags.numel() else None,
                scales[:, start // group : math.ceil(stop / group)],
                self.stored.input_scales[self.columns],
                order,
            )
            native.launch(Op("import_codes", tensors, (*matrix, first)))

    def _span(self) -> tuple[int, int]:
        """Of the groups that hold its columns."""
        least, most = map(int, self.columns.aminmax())
        width = _round_up(len(self.stored.input_scales), _BLOCK)
        return least - least % self.kind.block, min(_round_up(most + 1, self.kind.block), width)

    def _format(self) -> Format:
        start, stop = self._span()
        in_place = is_range(self.columns) and self.columns[0] == start
        fills = _round_up(len(self.columns), _BLOCK) == stop - start
        return Format(self.kind, slots=0 if in_place and fills else stop - start)


def export_rows(data: torch.Tensor, matrix: Dimensions, kind: Kind, rows: range) -> Codes:
    """Reads a band of a packed matrix."""
    band, per_byte = Codes.empty(kind, (len(rows), matrix[2])), 8 // kind.bits
    codes, tags = (each.new_empty(len(rows), each.shape[1] * per_byte) for each in band[:2])
    tensors = (data, codes, tags if tags.numel() else None, band.scales, band.input_scales)
    native.launch(Op("export_codes", tensors, (*matrix, rows.start)))
    if per_byte == 2:
        codes, tags = (each[:, 0::2] | each[:, 1::2] << 4 for each in (codes, tags))
    return band._replace(codes=codes, tags=tags)


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
