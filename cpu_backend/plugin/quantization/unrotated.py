"""Exports of format 1, whose weights were not rotated. They are held as plain values."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch

from cpu_backend.kernels.formats import Kind
from cpu_backend.kernels.repack import Source, bit_fields, select_columns

_GROUPS = {8: 64, 4: 32}


class UnrotatedCodes(NamedTuple):
    codes: torch.Tensor
    tags: torch.Tensor
    output_scales: torch.Tensor
    input_scales: torch.Tensor

    @classmethod
    def empty(cls, kind: Kind, shape: Sequence[int], device: str) -> Self:
        *stack, outputs, inputs = shape
        layouts = (
            ((outputs, math.ceil(inputs * kind.bits / 8)), torch.uint8),
            ((outputs, math.ceil(inputs / _GROUPS[kind.bits])), torch.int16),
            ((outputs,), torch.float32),
            ((inputs,), torch.float32),
        )
        return cls(*(torch.empty(*stack, *own, dtype=t, device=device) for own, t in layouts))


@dataclass(frozen=True, eq=False)
class UnrotatedSource(Source):
    stored: UnrotatedCodes

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        """A tag is a float with 4 bits of exponent, whose last 6 bits double as the zero point."""
        codes, tags, by_output = (each[rows] for each in self.stored[:3])
        tags = (tags.int() % 2**16)[:, self.columns // _GROUPS[self.kind.bits]]
        codes = select_columns(bit_fields(codes, self.kind.bits), self.columns)
        steps = codes - tags % 64 / 4 if self.kind.bits == 4 else codes.view(torch.int8)
        scales = (1 + tags % 4096 / 4096) * 2.0 ** (tags // 4096 - 15)
        return by_output[:, None] * self.stored.input_scales[self.columns] * scales * steps

    def layout(self) -> Hashable:
        return self.kind
