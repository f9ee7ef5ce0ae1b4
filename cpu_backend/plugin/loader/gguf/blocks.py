"""Reads each of GGUF's types as a source of rows. The `gguf` package defines the layouts."""

from collections.abc import Callable
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import quants

from cpu_backend.errors import Refusal
from cpu_backend.kernels import formats
from cpu_backend.kernels.formats import Kind
from cpu_backend.kernels.repack import FloatRows, Source, bit_fields
from cpu_backend.kernels.tagged_blocks import E2M1_DOUBLED, Parts, TaggedBlocks, nvfp4_parts
from cpu_backend.plugin.loader.gguf.reader import Stored

Octets = torch.Tensor
"""uint8 [rows, blocks, bytes]"""


class _Layout(NamedTuple):
    kind: Kind
    bits: float
    """Of a packed weight, with its share of the scales."""
    read: Callable[[Octets], Parts]
    table: tuple[int, ...] = ()


def _halves(octets: Octets) -> torch.Tensor:
    return torch.from_numpy(octets.contiguous().numpy().view("<f2").astype("f2", copy=False))


def _scale_and_minimum(octets: Octets) -> torch.Tensor:
    """These types add their minimum, and the others subtract it."""
    return _halves(octets[..., :4]) * torch.tensor([1, -1], dtype=torch.float16)


def _planes(low: torch.Tensor, bits: int, high: torch.Tensor) -> torch.Tensor:
    return low.add_(high, alpha=2**bits)


def _nibbles(octets: Octets) -> Parts:
    return Parts(bit_fields(octets[..., 2:], 4, 16), _halves(octets[..., :2]))


def _q4_1(octets: Octets) -> Parts:
    return Parts(bit_fields(octets[..., 4:], 4, 16), _scale_and_minimum(octets))


def _q5(octets: Octets) -> Parts:
    codes = _planes(bit_fields(octets[..., -16:], 4, 16), 4, bit_fields(octets[..., -20:-16], 1))
    has_minimum = octets.shape[-1] == 24
    return Parts(codes, _scale_and_minimum(octets) if has_minimum else _halves(octets[..., :2]))


def _q8_0(octets: Octets) -> Parts:
    return Parts(octets[..., 2:] ^ 128, _halves(octets[..., :2]))


def _q2_k(octets: Octets) -> Parts:
    return Parts(bit_fields(octets[..., 16:80], 2, 32), octets[..., :16], _halves(octets[..., 80:]))


def _q3_k(octets: Octets) -> Parts:
    codes = _planes(bit_fields(octets[..., 32:96], 2, 32), 2, bit_fields(octets[..., :32], 1, 32))
    tags = _planes(bit_fields(octets[..., 96:104], 4, 8), 4, bit_fields(octets[..., 104:108], 2, 4))
    return Parts(codes, tags - 32, _halves(octets[..., 108:]))


def _q4_k_or_q5_k(octets: Octets) -> Parts:
    codes = bit_fields(octets[..., -128:], 4, 32)
    if octets.shape[-1] == 176:
        codes = _planes(codes, 4, bit_fields(octets[..., 16:48], 1, 32))
    # Of the 6-bit scales and minimums, the last four of each are spread over the spare bits.
    early = octets[..., 4:12].contiguous()
    late = _planes(bit_fields(octets[..., 12:16], 4, 4), 4, early >> 6)
    tags = torch.cat([each.unflatten(-1, (2, 4)).mT for each in (early & 63, late)], -2)
    return Parts(codes, tags, _halves(octets[..., :4]))


def _q6_k(octets: Octets) -> Parts:
    codes = _planes(
        bit_fields(octets[..., :128], 4, 64), 4, bit_fields(octets[..., 128:192], 2, 32)
    )
    return Parts(codes, octets[..., 192:208], _halves(octets[..., 208:]))


def _iq4_xs(octets: Octets) -> Parts:
    tags = _planes(bit_fields(octets[..., 4:8], 4), 4, bit_fields(octets[..., 2:4], 2))
    return Parts(bit_fields(octets[..., 8:], 4, 16), tags - 32, _halves(octets[..., :2]))


def _mxfp4(octets: Octets) -> Parts:
    if octets[..., 0].max() == 0xFF:
        raise ValueError("its scales are not all finite")
    return Parts(bit_fields(octets[..., 1:], 4, 16), octets[..., :1])


def _nvfp4(octets: Octets) -> Parts:
    tags = octets[..., :4].flatten(1)
    codes = bit_fields(octets[..., 4:], 4, 8).flatten(1)
    return nvfp4_parts(codes, (tags & 0x7F) * (tags != 0x7F), torch.ones(len(codes)))


def _values(octets: Octets, kind: Type) -> torch.Tensor:
    return torch.from_numpy(gguf.dequantize(octets.flatten(1).numpy(), kind))


def _ternary(kind: Type) -> _Layout:
    def read(octets: Octets) -> Parts:
        scales = _halves(octets[..., -2:])
        steps = (_values(octets, kind).view(*scales.shape[:2], -1) / scales).nan_to_num(0)
        ones = torch.full((*scales.shape[:2], 16), 0x11, dtype=torch.uint8)
        return Parts((steps + 1).to(torch.uint8), ones, scales.expand(-1, -1, 2))

    return _Layout(formats.Q2_K, 2.625, read)


def _lattice(kind: Type, group: int, *sizes: int) -> _Layout:
    """Each weight of these types is one of a few sizes, with a sign, times its group's scale.

    The package gives only the products. A group's largest weight has one of the sizes, so each is
    tried. Rounding the scale to float16 is the only change.
    """
    table = tuple(sorted({sign * size for size in sizes for sign in (1, -1)}))
    entries, top = torch.tensor(table, dtype=torch.float32), max(sizes)
    nearest = (torch.arange(-top, top + 1)[:, None] - entries).abs().argmin(1)

    def read(octets: Octets) -> Parts:
        groups = _values(octets, kind).view(-1, group)
        peaks, left = groups.abs().amax(1), torch.arange(len(groups))
        codes, scales = torch.empty_like(groups, dtype=torch.uint8), torch.empty_like(peaks)
        for size in sorted(sizes, reverse=True):
            scales[left] = peaks[left] / size
            steps = (groups[left] / scales[left, None]).nan_to_num(size)
            found = nearest[steps.round().long() + top]
            codes[left] = found.to(torch.uint8)
            left = left[(entries[found] - steps).abs().amax(1) > 1e-3]
        if len(left):
            raise ValueError(f"its values are not those of {kind.name}")
        return Parts(
            codes.view(len(octets), -1, 32), scales.half().view(len(octets), -1, 32 // group)
        )

    form = formats.TABLE32 if group == 32 else formats.TABLE16
    return _Layout(form, 4 + 16 / group, read, table + (0,) * (16 - len(table)))


_FLOATS = {Type.F32: formats.FLOAT32, Type.F16: formats.FLOAT16, Type.BF16: formats.BFLOAT16}
_KEPT = {
    Type.Q4_0: _Layout(formats.Q4_0, 4.5, _nibbles),
    Type.Q4_1: _Layout(formats.Q4_1, 5, _q4_1),
    Type.Q5_0: _Layout(formats.Q5_0, 5.5, _q5),
    Type.Q5_1: _Layout(formats.Q5_1, 6, _q5),
    Type.Q8_0: _Layout(formats.Q8_0, 8.5, _q8_0),
    Type.Q2_K: _Layout(formats.Q2_K, 2.625, _q2_k),
    Type.Q3_K: _Layout(formats.Q3_K, 3.5625, _q3_k),
    Type.Q4_K: _Layout(formats.Q4_K, 4.625, _q4_k_or_q5_k),
    Type.Q5_K: _Layout(formats.Q5_K, 5.625, _q4_k_or_q5_k),
    Type.Q6_K: _Layout(formats.Q6_K, 6.5625, _q6_k),
    Type.IQ4_NL: _Layout(formats.TABLE32, 4.5, _nibbles, quants.IQ4_NL.kvalues),
    Type.IQ4_XS: _Layout(formats.IQ4_XS, 4.3125, _iq4_xs, quants.IQ4_NL.kvalues),
    Type.MXFP4: _Layout(formats.MXFP4, 4.25, _mxfp4, E2M1_DOUBLED),
    Type.NVFP4: _Layout(formats.NVFP4, 4.625, _nvfp4, E2M1_DOUBLED),
}
WIDENED = {
    Type.TQ1_0: _ternary(Type.TQ1_0),
    Type.TQ2_0: _ternary(Type.TQ2_0),
    Type.IQ1_S: _lattice(Type.IQ1_S, 32, 1, 7, 9),
    Type.IQ1_M: _lattice(Type.IQ1_M, 16, 1, 7, 9),
    Type.IQ2_XXS: _lattice(Type.IQ2_XXS, 32, 8, 25, 43),
    Type.IQ2_XS: _lattice(Type.IQ2_XS, 16, 8, 25, 43),
    Type.IQ2_S: _lattice(Type.IQ2_S, 16, 8, 25, 43),
    Type.IQ3_XXS: _lattice(Type.IQ3_XXS, 32, 4, 12, 20, 28, 36, 44, 52, 62),
    Type.IQ3_S: _lattice(Type.IQ3_S, 32, 1, 3, 5, 7, 9, 11, 13, 15),
}
_LAYOUTS = _KEPT | WIDENED


def packed_bits(tensor: Stored) -> float:
    """Refuses a type that cannot be read."""
    if tensor.type in _FLOATS:
        return tensor.bits
    if tensor.type not in _LAYOUTS:
        raise Refusal(
            f"{tensor.name} has the GGUF type {tensor.type.name}, which cpu-backend cannot read. "
            "Choose a file of another type, such as Q4_K_M."
        )
    return _LAYOUTS[tensor.type].bits


def source_of(tensor: Stored, scales: torch.Tensor | None = None) -> Source:
    """NVFP4 may have `scales`: one for the tensor, or for each matrix of a stack."""
    sizes = (tensor.rows, torch.arange(tensor.shape[-1]))
    if kind := _FLOATS.get(tensor.type):

        def read_floats(rows: torch.Tensor) -> torch.Tensor:
            words = tensor.read(rows.numpy()).view(f"<i{kind.bits // 8}")
            native = words.astype(np.dtype(words.dtype.name), copy=False)
            return torch.from_numpy(native).view(getattr(torch, kind.name))

        return FloatRows(tensor.name, kind, *sizes, read_floats)
    layout, block_bytes = _LAYOUTS[tensor.type], gguf.GGML_QUANT_SIZES[tensor.type][1]

    def read(rows: torch.Tensor) -> Parts:
        octets = torch.from_numpy(tensor.read(rows.numpy()))
        parts = layout.read(octets.view(len(rows), -1, block_bytes))
        if scales is None or parts.factors is None:
            return parts
        own = scales[rows * len(scales) // tensor.rows]
        return parts._replace(factors=parts.factors * own.view(-1, 1, 1))

    return TaggedBlocks(tensor.name, layout.kind, *sizes, read, layout.table)
