"""The codes of `cpu_int8` and `cpu_int4` in plain rows, which are the same for every variant."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, cast

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.formats import Format, Kind
from cpu_backend.kernels.linear import Dimensions
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.repack import Bands, Source, bit_fields, is_range, select_columns


class Codes(NamedTuple):
    """docs/formats.md says what these mean. Each may have a first dimension for a stack."""

    codes: torch.Tensor
    """uint8 [outputs, bytes]. Of two 4-bit codes, the first has the low bits."""
    tags: torch.Tensor
    """int16 [outputs, groups]"""
    output_scales: torch.Tensor
    input_scales: torch.Tensor

    @classmethod
    def empty(cls, kind: Kind, shape: Sequence[int], device: str = "cpu") -> Self:
        *stack, outputs, inputs = shape
        layouts = (
            ((outputs, math.ceil(inputs * kind.bits / 8)), torch.uint8),
            ((outputs, math.ceil(inputs / kind.block)), torch.int16),
            ((outputs,), torch.float32),
            ((inputs,), torch.float32),
        )
        return cls(*(torch.empty(*stack, *own, dtype=t, device=device) for own, t in layouts))


@dataclass(frozen=True, eq=False)
class PortableCodes(Source):
    stored: Codes

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        whole = replace(self, columns=torch.arange(len(self.stored.input_scales)))
        return select_columns(whole._values_as_packed(Format(self.kind), rows), self.columns)

    def layout(self) -> Hashable:
        scales = self.stored.input_scales
        return self.kind, scales.numpy().tobytes(), self.columns.numpy().tobytes()

    def format_with(self, others: Sequence[Self]) -> Format | None:
        fit = all(
            each.kind == self.kind
            and is_range(each.columns)
            and each.columns[0] % self.kind.block == 0
            for each in (self, *others)
        )
        return Format(self.kind) if fit else None

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        input_scales = self.stored.input_scales[self.columns]
        groups = self.columns[:: self.kind.block] // self.kind.block
        for first, source, rows in bands:
            codes, tags, scales = (each[rows] for each in cast(PortableCodes, source).stored[:3])
            codes = select_columns(bit_fields(codes, self.kind.bits), self.columns)
            tensors = (data, codes, tags[:, groups].int().contiguous(), scales, input_scales)
            native.launch(Op("import_codes", tensors, (*matrix, first)))


def export_rows(data: torch.Tensor, matrix: Dimensions, kind: Kind, rows: range) -> Codes:
    """Reads a band of a packed matrix."""
    inputs, band = matrix[2], Codes.empty(kind, (len(rows), matrix[2]))
    per_byte = 8 // kind.bits
    codes = torch.zeros(len(rows), band.codes.shape[1] * per_byte, dtype=torch.uint8)
    tags = torch.empty_like(band.tags, dtype=torch.int32)
    tensors = (data, codes[:, :inputs], tags, band.output_scales, band.input_scales)
    native.launch(Op("export_codes", tensors, (*matrix, rows.start)))
    if per_byte == 2:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return band._replace(codes=codes, tags=tags.short())
