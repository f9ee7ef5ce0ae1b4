"""Packed weights, and the products and look-ups that read them."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cache

import torch

from cpu_backend.kernels import native, pages
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride

_slabs = pages.Slabs()


class Format(IntEnum):
    """How the weights are stored. csrc/kernels/weights.h has the layouts."""

    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4

    @classmethod
    def of(cls, dtype: torch.dtype, bits: int | None) -> "Format":
        name = str(dtype).removeprefix("torch.").upper()
        if not dtype.is_floating_point or name not in cls.__members__:
            raise ValueError(f"weights must be float32, bfloat16 or float16, not {dtype}")
        if bits not in (None, 8, 4):
            raise ValueError(f"weights can be quantized to 8 or 4 bits, not {bits}")
        return cls[name if bits is None else f"INT{bits}"]


@dataclass(frozen=True)
class PackedWeight:
    """A matrix [outputs, inputs] in the layout of the kernel variant in use."""

    data: torch.Tensor
    format: Format
    outputs: int
    inputs: int


def packed_bytes(outputs: int, inputs: int, dtype: torch.dtype, bits: int | None = None) -> int:
    return _sizes(native.variant(), Format.of(dtype, bits), outputs, inputs)[0]


def pack(weight: torch.Tensor, bits: int | None = None) -> PackedWeight:
    """Packs `weight` exactly, or quantized to `bits`. The result does not refer to it."""
    if weight.ndim != 2:
        raise ValueError(f"a weight must be [outputs, inputs], not {list(weight.shape)}")
    form, (outputs, inputs) = Format.of(weight.dtype, bits), weight.shape
    data = _slabs.take(packed_bytes(outputs, inputs, weight.dtype, bits))
    native.launch(Op("pack", (data, with_unit_stride(weight)), (form, outputs, inputs)))
    return PackedWeight(data, form, outputs, inputs)


def linear(
    x: torch.Tensor,
    weight: PackedWeight,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """x @ weight.T + bias, summed in float32."""
    matrix = (int(weight.format), weight.outputs, weight.inputs)
    return _linear(x, weight.data, *matrix, bias, out_dtype or x.dtype)


def embedding(ids: torch.Tensor, weight: PackedWeight, dtype: torch.dtype) -> torch.Tensor:
    """weight[ids], so that a tied output head is the only copy."""
    return _embedding(ids, weight.data, int(weight.format), weight.outputs, weight.inputs, dtype)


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
) -> torch.Tensor:
    out = ids.new_empty((*ids.shape, inputs), dtype=dtype)
    tensors = (out.view(-1, inputs), ids.reshape(-1), packed)
    native.launch(Op("embedding", tensors, (form, outputs, inputs)))
    return out


@cache
def _sizes(variant: str, form: int, outputs: int, inputs: int) -> tuple[int, int]:
    """The bytes of the packed weight, and of one row of prepared activations."""
    return native.query("packed_sizes", (form, outputs, inputs))
