"""Packs weights that are already quantized, with no value changed.

They stay where the checkpoint has them until they are packed, and are then unpacked a band of rows
at a time. So repacking needs little memory beyond its result.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Self

import torch

from cpu_backend.kernels import linear, native
from cpu_backend.kernels.formats import Format, Kind, Segment
from cpu_backend.kernels.linear import Dimensions
from cpu_backend.kernels.native import Op

_WEIGHTS_IN_A_BAND = 1 << 22
# Each segment is a product of its own. A matrix that would need more is held as plain values.
_MOST_SEGMENTS = 8
_SOURCE_SHIFT = 32

NO_SOURCE = -1
"""In a row index: this row is not quantized."""

Bands = Iterable[tuple[int, "Source", torch.Tensor]]
"""For each run of rows from one source: its first row in the matrix, the source, and its rows."""


@dataclass(frozen=True, eq=False)
class Source(ABC):
    """A matrix [outputs, inputs] as a checkpoint stores it."""

    name: str
    kind: Kind
    outputs: int
    columns: torch.Tensor
    """Where each input is in a stored row."""

    def cut(self, inputs: slice | torch.Tensor) -> Self:
        """Some of the inputs, each at most once. A block that is cut through keeps its scale."""
        return replace(self, columns=self.columns[inputs])

    @abstractmethod
    def values(self, rows: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def layout(self) -> Hashable:
        """Neighbouring rows share a segment if this is equal."""

    def format_with(self, others: Sequence[Self]) -> Format | None:
        """For one segment of each matrix in a stack. None if plain values are the best."""
        return None

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        """Packs one segment, whose sources all have this one's layout."""
        raise NotImplementedError("a source that names a format must fill it")

    def _values_as_packed(self, form: Format, rows: torch.Tensor) -> torch.Tensor:
        """So that only the kernels need to know what the codes mean."""
        matrix = (form.word, len(rows), len(self.columns))
        data = torch.empty(native.query("packed_sizes", matrix)[0], dtype=torch.uint8)
        self.fill(data, matrix, form, [(0, self, rows)])
        values = torch.empty(matrix[1:], dtype=torch.float32)
        native.launch(Op("embedding", (values, torch.arange(len(rows)), data), matrix))
        return values


@dataclass(frozen=True, eq=False)
class FloatRows(Source):
    """Floats that keep their dtype, whatever the model's is."""

    read: Callable[[torch.Tensor], torch.Tensor]

    def values(self, rows: torch.Tensor) -> torch.Tensor:
        return select_columns(self.read(rows), self.columns)

    def layout(self) -> Hashable:
        return self.kind

    def format_with(self, others: Sequence[Self]) -> Format | None:
        return Format(self.kind) if all(each.kind == self.kind for each in others) else None

    def fill(self, data: torch.Tensor, matrix: Dimensions, form: Format, bands: Bands) -> None:
        weight = torch.empty(matrix[1:], dtype=getattr(torch, self.kind.name))
        for first, source, rows in bands:
            weight[first : first + len(rows)] = source.values(rows)
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise ValueError(f"{self.name} holds NaN or infinite values")
        native.launch(Op("pack", (data, weight), matrix))


def is_range(numbers: torch.Tensor) -> bool:
    return bool((numbers.diff() == 1).all())


def select_columns(rows: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """rows[:, columns], as a view if it can be."""
    if is_range(columns):
        return rows.narrow(1, int(columns[0]), len(columns))
    return rows.index_select(1, columns)


def bit_fields(octets: torch.Tensor, bits: int, span: int = 1) -> torch.Tensor:
    """Each `span` bytes give their lowest fields, then their next ones, and so on."""
    octets = octets.contiguous().unflatten(-1, (-1, span))
    fields = [octets >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, -2).flatten(-3)


def renumbered(index: torch.Tensor, earlier_sources: int) -> torch.Tensor:
    """A row index, for a list that has so many other sources before its own.

    A row index is an int64 tensor. For each row of a matrix, it holds the number of a source in a
    list, shifted left by 32, plus the number of a row in that source.
    """
    return index + (earlier_sources << _SOURCE_SHIFT)


def sources_of(index: torch.Tensor) -> torch.Tensor:
    return index >> _SOURCE_SHIFT


def without_unused(
    sources: Sequence[Source], index: torch.Tensor
) -> tuple[Sequence[Source], torch.Tensor]:
    if len(sources) == 1:
        return sources, index
    numbers = sources_of(index)
    used, places = numbers.unique(return_inverse=True)
    return [sources[n] for n in used.tolist()], index + (places - numbers << _SOURCE_SHIFT)


def dequantize(sources: Sequence[Source], index: torch.Tensor, out: torch.Tensor) -> None:
    """Writes the rows of `out` for which the one-dimensional `index` has a source."""
    for first, source, rows in bands_of(sources, index):
        out[first : first + len(rows)] = source.values(rows)


def pack(
    sources: Sequence[Source], index: torch.Tensor, plain: torch.Tensor
) -> tuple[linear.PackedWeight, bool]:
    """Packs a matrix or a stack, whose rows without a source are in `plain`.

    Rows that no format holds in less than 16 bits a weight are dequantized into `plain` first.
    Also returns whether `plain` was used.
    """
    index, plain_format = index.view(-1, plain.shape[-2]), Format.of(plain.dtype, None)
    chosen = _formats(sources, index)
    packed = linear.allocate([Segment(form or plain_format, n) for form, n in chosen], plain.shape)
    for (form, _), part in zip(chosen, packed.parts(), strict=True):
        if form is None:
            for own, matrix in zip(index, plain.view(*index.shape, -1), strict=True):
                dequantize(sources, own[part.rows], matrix[part.rows])
            linear.pack_part(part, plain)
        else:
            for data, own in zip(part.stack, index[:, part.rows], strict=True):
                first = sources[int(sources_of(own[0]))]
                first.fill(data, part.matrix, form, bands_of(sources, own))
    return packed, any(form is None for form, _ in chosen)


def bands_of(
    sources: Sequence[Source], index: torch.Tensor
) -> Iterator[tuple[int, Source, torch.Tensor]]:
    numbers, counts = sources_of(index).unique_consecutive(return_counts=True)
    first = 0
    for number, count in zip(numbers.tolist(), counts.tolist(), strict=True):
        if number != NO_SOURCE:
            source, rows = sources[number], renumbered(index[first : first + count], -number)
            height = max(_WEIGHTS_IN_A_BAND // len(source.columns), 1)
            for start in range(0, count, height):
                yield first + start, source, rows[start : start + height]
        first += count


def _formats(sources: Sequence[Source], index: torch.Tensor) -> list[tuple[Format | None, int]]:
    """Cuts the outputs wherever any matrix of the stack changes its layout."""
    classes: dict[Hashable, int] = {}
    numbers = [classes.setdefault(source.layout(), len(classes)) for source in sources]
    by_row = torch.tensor([*numbers, NO_SOURCE])[sources_of(index)]
    changes = (by_row[:, 1:] != by_row[:, :-1]).any(0).nonzero().flatten() + 1
    if len(changes) >= _MOST_SEGMENTS:
        return [(None, index.shape[1])]
    chosen = []
    for start, stop in pairwise([0, *changes.tolist(), index.shape[1]]):
        used = sources_of(index[:, start]).unique().tolist()
        first, *others = (sources[number] for number in used)
        alike = NO_SOURCE not in used and all(type(each) is type(first) for each in others)
        chosen.append((first.format_with(others) if alike else None, stop - start))
    return chosen
