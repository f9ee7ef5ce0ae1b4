"""Codes with narrow scales: GGUF's types, MXFP4 and NVFP4. See csrc/kernels/block_formats.h."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.formats import Format
from cpu_backend.kernels.linear import Dimensions
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.repack import Bands, Source, select_columns

E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""The table of MXFP4 and NVFP4."""


class Parts(NamedTuple):
    """Of some stored rows. Each is [rows, blocks, ...], where a block has `kind.block` inputs."""

    codes: torch.Tensor
    """uint8"""
    tags: torch.Tensor
    """The scale of each group, and then its minimum if it has one."""
    factors: torch.Tensor | None = None
    """What multiplies those."""


@dataclass(frozen=True, eq=False)
class TaggedBlocks(Source):
    read: Callable[[torch.Tensor], Parts]
    table: tuple[int, ...] = ()
    """What the 16 codes stand for, in a kind that looks them up."""

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        return self._values_as_packed(self._format(), rows)

    def layout(self) -> Hashable:
        return self.kind, self.table, self._places()[1].numpy().tobytes()

    def format_with(self, others: Sequence[Self]) -> Format | None:
        form = self._format()
        alike = all(each.layout() == self.layout() for each in others)
        return form if alike and form.slots * self.kind.bits < 16 * len(self.columns) else None

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        order = table = None
        if form.slots:
            order = torch.full((form.slots,), -1, dtype=torch.int32)
            order[self._places()[1]] = torch.arange(len(self.columns), dtype=torch.int32)
        if self.table:
            table = torch.tensor(self.table, dtype=torch.int8).view(torch.uint8)
        for first, source, rows in bands:
            parts = cast(TaggedBlocks, source)._bytes(rows)
            native.launch(Op("repack_blocks", (data, *parts, table, order), (*matrix, first)))

    def _bytes(self, rows: torch.Tensor) -> list[torch.Tensor | None]:
        blocks, parts = self._places()[0], self.read(rows)
        floats = (each for each in parts if each is not None and each.is_floating_point())
        if not all(each.isfinite().all() for each in floats):
            raise ValueError(f"the scales of {self.name} are not all finite")
        return [
            part if part is None else _row_bytes(select_columns(part, blocks)) for part in parts
        ]

    def _places(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The stored blocks that are in use, and each input's slot among them."""
        size = self.kind.block
        blocks, numbers = (self.columns // size).unique(return_inverse=True)
        return blocks, numbers * size + self.columns % size

    def _format(self) -> Format:
        slots = self._places()[1]
        is_in_order = torch.equal(slots, torch.arange(len(slots)))
        return Format(self.kind, slots=0 if is_in_order else int(slots.max()) + 1)


def in_blocks(rows: torch.Tensor, size: int) -> torch.Tensor:
    """[rows, n] as [rows, blocks, size], with zeros at the end."""
    return torch.nn.functional.pad(rows, (0, -rows.shape[1] % size)).unflatten(1, (-1, size))


def nvfp4_parts(codes: torch.Tensor, tags: torch.Tensor, scales: torch.Tensor) -> Parts:
    """From codes [rows, inputs], the bytes of their E4M3 scales, and a scale for each row."""
    codes = in_blocks(codes, 256)
    factors = (scales.float() / 2).view(-1, 1, 1).expand(*codes.shape[:2], 1)
    return Parts(codes, in_blocks(tags, 16), factors)


def _row_bytes(part: torch.Tensor) -> torch.Tensor:
    return part.contiguous().view(-1).view(torch.uint8).view(len(part), -1)
