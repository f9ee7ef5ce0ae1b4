"""Packed weights, and the products and look-ups that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import torch

from cpu_backend.kernels import native, pages
from cpu_backend.kernels.formats import Format, Segment, layout_name
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride

_slabs = pages.Slabs()
_ALIGNMENT = 128

Dimensions = tuple[int, int, int]
"""A format's word, the outputs and the inputs. The ints of every op start with these."""


class Part(NamedTuple):
    """One segment of a packed weight, as the kernels take it."""

    stack: torch.Tensor
    """[matrices, bytes]"""
    matrix: Dimensions
    rows: slice
    """Which of the weight's outputs it holds."""


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [outputs, inputs], or a stack of them, in the layout of the variant in use.

    `data` holds one segment after the other, and each segment that part of every matrix.
    """

    data: torch.Tensor
    segments: tuple[Segment, ...]
    inputs: int
    stacked: int | None = None

    @classmethod
    def of(cls, data: torch.Tensor, segments: Sequence[Segment], shape: Sequence[int]) -> Self:
        return cls(data, tuple(segments), shape[-1], *shape[:-2])

    @property
    def outputs(self) -> int:
        return sum(segment.outputs for segment in self.segments)

    @property
    def shape(self) -> tuple[int, ...]:
        return *filter(None, [self.stacked]), self.outputs, self.inputs

    @property
    def layout(self) -> str:
        return layout_name(self.segments)

    @property
    def is_quantized(self) -> bool:
        return any(segment.format.is_quantized for segment in self.segments)

    def parts(self) -> list[Part]:
        return _parts(*self.arguments(), self.stacked)

    def arguments(self) -> tuple[torch.Tensor, list[int], list[int], int]:
        """The weight in the types that a PyTorch op can take."""
        words = [segment.format.word for segment in self.segments]
        return self.data, words, [segment.outputs for segment in self.segments], self.inputs


def packed_bytes(outputs: int, inputs: int, dtype: torch.dtype, bits: int | None = None) -> int:
    return _sizes(native.variant(), Format.of(dtype, bits).word, outputs, inputs)[0]


def allocate(segments: Sequence[Segment], shape: Sequence[int]) -> PackedWeight:
    """Room for a matrix, or a stack of them."""
    sizes = [_sizes(native.variant(), form.word, n, shape[-1])[0] for form, n in segments]
    if len(shape) == 3:
        data = _slabs.take(shape[0] * sum(map(_aligned, sizes)), shape[0] * len(sizes))
    else:
        data = _slabs.take(sum(map(_aligned, sizes[:-1])) + sizes[-1], len(sizes))
    return PackedWeight.of(data, segments, shape)


def pack(weight: torch.Tensor, bits: int | None = None) -> PackedWeight:
    """Packs `weight` exactly, or quantized to `bits`. The result does not refer to it."""
    if weight.ndim not in (2, 3):
        raise ValueError(
            f"a weight must be [outputs, inputs], or a stack of those, not {list(weight.shape)}"
        )
    packed = allocate([Segment(Format.of(weight.dtype, bits), weight.shape[-2])], weight.shape)
    pack_part(packed.parts()[0], weight)
    return packed


def pack_part(part: Part, weight: torch.Tensor) -> None:
    """Fills one segment from its rows of `weight`."""
    matrices = with_unit_stride(weight if weight.ndim == 3 else weight[None])
    for data, matrix in zip(part.stack, matrices, strict=True):
        native.launch(Op("pack", (data, matrix[part.rows]), part.matrix))


def unpack(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The values that products with `weight` use."""
    values = torch.empty((weight.stacked or 1, weight.outputs, weight.inputs), dtype=dtype)
    for part in weight.parts():
        ids = torch.arange(part.matrix[1])
        for data, matrix in zip(part.stack, values, strict=True):
            native.launch(Op("embedding", (matrix[part.rows], ids, data), part.matrix))
    return values.view(weight.shape)


def requantize(weight: PackedWeight, bits: int) -> PackedWeight:
    """A copy in fewer bits. Only one matrix of a stack is ever unpacked."""
    copy = allocate([Segment(Format.of(torch.bfloat16, bits), weight.outputs)], weight.shape)
    values = torch.empty((weight.outputs, weight.inputs), dtype=torch.bfloat16)
    sources, (target,) = weight.parts(), copy.parts()
    for index, data in enumerate(target.stack):
        for part in sources:
            tensors = (values[part.rows], torch.arange(part.matrix[1]), part.stack[index])
            native.launch(Op("embedding", tensors, part.matrix))
        native.launch(Op("pack", (data, values), target.matrix))
    return copy


def linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, summed in float32."""
    return _linear(x, *weight.arguments(), bias, out_dtype or x.dtype)


def grouped_linear(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: PackedWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x[t, k] @ weights[ids[t, k]].T + bias[ids[t, k]]. Only the chosen matrices are read."""
    return _grouped_linear(
        x, ids, *weights.arguments(), weights.stacked, bias, out_dtype or x.dtype
    )


def embedding(
    ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype, first: int | None = None
) -> torch.Tensor:
    """weight[ids], so that a tied output head is the only copy.

    With `first`, the weight is the shard of a table that starts at that id, and others give zeros.
    """
    ((form, outputs),) = weight.segments
    return _embedding(ids, weight.data, form.word, outputs, weight.inputs, dtype, first)


@torch_op("linear")
def _linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    forms: list[int],
    outputs: list[int],
    inputs: int,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    rows = with_unit_stride(x).flatten(0, -2) if x.ndim > 1 else with_unit_stride(x)[None]
    out = x.new_empty((*x.shape[:-1], sum(outputs)), dtype=dtype)
    if len(forms) == 1:  # The usual case needs none of the views below.
        _multiply(out.view(-1, outputs[0]), rows, packed, (forms[0], outputs[0], inputs), bias)
        return out
    for stack, matrix, own in _parts(packed, forms, outputs, inputs, None):
        own_bias = None if bias is None else bias[own]
        _multiply(out.view(-1, sum(outputs))[:, own], rows, stack[0], matrix, own_bias)
    return out


def _multiply(
    out: torch.Tensor,
    rows: torch.Tensor,
    packed: torch.Tensor,
    matrix: Dimensions,
    bias: torch.Tensor | None,
) -> None:
    row_bytes = _sizes(native.variant(), *matrix)[1]
    prepared = rows.new_empty((rows.shape[0], row_bytes), dtype=torch.uint8)
    native.launch(
        Op("prepare", (rows, prepared, packed), matrix),
        Op("matmul", (out, prepared, packed, bias), matrix),
    )


@torch_op("embedding")
def _embedding(
    ids: torch.Tensor,
    packed: torch.Tensor,
    form: int,
    outputs: int,
    inputs: int,
    dtype: torch.dtype,
    first: int | None,
) -> torch.Tensor:
    out = ids.new_empty((*ids.shape, inputs), dtype=dtype)
    tensors = (out.view(-1, inputs), ids.reshape(-1), packed)
    native.launch(Op("embedding", tensors, (form, outputs, inputs, first or 0, first is not None)))
    return out


@torch_op("grouped_linear")
def _grouped_linear(
    x: torch.Tensor,
    ids: torch.Tensor,
    packed: torch.Tensor,
    forms: list[int],
    outputs: list[int],
    inputs: int,
    stacked: int | None,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], sum(outputs)), dtype=dtype)
    for stack, matrix, own in _parts(packed, forms, outputs, inputs, stacked):
        own_bias = None if bias is None else bias[..., own]
        tensors = (out[..., own], with_unit_stride(x), ids, stack, own_bias)
        native.launch(Op("grouped_matmul", tensors, matrix))
    return out


def _parts(
    packed: torch.Tensor, forms: list[int], outputs: list[int], inputs: int, stacked: int | None
) -> list[Part]:
    parts, start, row = [], 0, 0
    for form, count in zip(forms, outputs, strict=True):
        size = _sizes(native.variant(), form, count, inputs)[0]
        stop = start + (stacked or 1) * _aligned(size)
        stack = packed[start:stop].view(stacked or 1, -1)[:, :size]
        parts.append(Part(stack, (form, count, inputs), slice(row, row + count)))
        start, row = stop, row + count
    return parts


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


@cache
def _sizes(variant: str, form: int, outputs: int, inputs: int) -> tuple[int, int]:
    """The bytes of the packed weight, and of one row of prepared activations."""
    return native.query("packed_sizes", (form, outputs, inputs))
