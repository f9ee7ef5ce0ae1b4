"""Packed weights, and the products and look-ups that read them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from cpu_backend.kernels import native, pages
from cpu_backend.kernels.formats import Format
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride

_slabs = pages.Slabs()
_STACK_ALIGNMENT = 128


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [outputs, inputs], or a stack of them, in the layout of the variant in use."""

    data: torch.Tensor
    format: Format
    outputs: int
    inputs: int
    stacked: int | None = None

    @classmethod
    def of(cls, data: torch.Tensor, form: Format, shape: Sequence[int]) -> "PackedWeight":
        return cls(data, form, shape[-2], shape[-1], *shape[:-2])

    @property
    def shape(self) -> tuple[int, ...]:
        return *filter(None, [self.stacked]), self.outputs, self.inputs

    @property
    def matrix(self) -> tuple[int, int, int]:
        """What the ints of every op on it start with."""
        return self.format.word, self.outputs, self.inputs

    def stack(self) -> torch.Tensor:
        """The bytes of each matrix."""
        return self.data.view(self.stacked or 1, -1)[:, : _sizes(native.variant(), *self.matrix)[0]]


def packed_bytes(outputs: int, inputs: int, dtype: torch.dtype, bits: int | None = None) -> int:
    return _sizes(native.variant(), Format.of(dtype, bits).word, outputs, inputs)[0]


def allocate(form: Format, shape: Sequence[int]) -> PackedWeight:
    """Room for a matrix, or a stack of them."""
    size = _sizes(native.variant(), form.word, *shape[-2:])[0]
    if len(shape) == 3:
        size = shape[0] * (size + -size % _STACK_ALIGNMENT)
    return PackedWeight.of(_slabs.take(size), form, shape)


def pack(weight: torch.Tensor, bits: int | None = None) -> PackedWeight:
    """Packs `weight` exactly, or quantized to `bits`. The result does not refer to it."""
    if weight.ndim not in (2, 3):
        raise ValueError(
            f"a weight must be [outputs, inputs], or a stack of those, not {list(weight.shape)}"
        )
    packed = allocate(Format.of(weight.dtype, bits), weight.shape)
    matrices = with_unit_stride(weight if weight.ndim == 3 else weight[None])
    for data, matrix in zip(packed.stack(), matrices, strict=True):
        native.launch(Op("pack", (data, matrix), packed.matrix))
    return packed


def unpack(weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """The values that products with `weight` use."""
    rows = torch.arange(weight.outputs)
    matrices = [_embedding(rows, data, *weight.matrix, dtype, None) for data in weight.stack()]
    return matrices[0] if weight.stacked is None else torch.stack(matrices)


def linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, summed in float32."""
    return _linear(x, weight.data, *weight.matrix, bias, out_dtype or x.dtype)


def grouped_linear(
    x: torch.Tensor, ids: torch.Tensor, weights: PackedWeight, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """x[t, k] @ weights[ids[t, k]].T + bias[ids[t, k]]. Only the chosen matrices are read."""
    return _grouped_linear(x, ids, weights.stack(), *weights.matrix, bias)


def embedding(
    ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype, first: int | None = None
) -> torch.Tensor:
    """weight[ids], so that a tied output head is the only copy.

    With `first`, the weight is the shard of a table that starts at that id, and others give zeros.
    """
    return _embedding(ids, weight.data, *weight.matrix, dtype, first)


@torch_op("linear")
def _linear(
    x: torch.Tensor,
    packed: torch.Tensor,
    form: int,
    outputs: int,
    inputs: int,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    matrix = (form, outputs, inputs)
    rows = with_unit_stride(x).flatten(0, -2) if x.ndim > 1 else with_unit_stride(x)[None]
    row_bytes = _sizes(native.variant(), *matrix)[1]
    prepared = x.new_empty((rows.shape[0], row_bytes), dtype=torch.uint8)
    out = x.new_empty((*x.shape[:-1], outputs), dtype=dtype)
    native.launch(
        Op("prepare", (rows, prepared, packed), matrix),
        Op("matmul", (out.view(-1, outputs), prepared, packed, bias), matrix),
    )
    return out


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
    stack: torch.Tensor,
    form: int,
    outputs: int,
    inputs: int,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    out = x.new_empty((*x.shape[:-1], outputs))
    tensors = (out, with_unit_stride(x), ids, stack, bias)
    native.launch(Op("grouped_matmul", tensors, (form, outputs, inputs)))
    return out


@cache
def _sizes(variant: str, form: int, outputs: int, inputs: int) -> tuple[int, int]:
    """The bytes of the packed weight, and of one row of prepared activations."""
    return native.query("packed_sizes", (form, outputs, inputs))
