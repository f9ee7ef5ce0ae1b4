"""Reads MXFP4 and NVFP4 layers, as gpt-oss, compressed-tensors and ModelOpt store them."""

from collections.abc import Callable

import torch

from cpu_backend.kernels import formats
from cpu_backend.kernels.repack import bit_fields
from cpu_backend.kernels.tagged_blocks import (
    E2M1_DOUBLED,
    Parts,
    TaggedBlocks,
    in_blocks,
    nvfp4_parts,
)


def holds(parts: dict[str, torch.Tensor]) -> bool:
    """No other format keeps its codes in unsigned bytes."""
    return any(
        parts[name].dtype == torch.uint8 for name in parts.keys() & {"weight", "weight_packed"}
    )


def read(
    name: str, parts: dict[str, torch.Tensor], before_read: Callable[[torch.Tensor], None]
) -> TaggedBlocks:
    """Takes out the parts that it uses."""
    stored = parts.pop("weight_packed" if "weight_packed" in parts else "weight")
    scales, (outputs, width) = parts.pop("weight_scale"), stored.shape
    is_nvfp4 = scales.dtype == torch.float8_e4m3fn
    group, not_a_number = (16, 0x7F) if is_nvfp4 else (32, 0xFF)
    is_mxfp4 = scales.dtype in (torch.uint8, torch.float8_e8m0fnu)
    if not (is_nvfp4 or is_mxfp4) or scales.shape != (outputs, 2 * width / group):
        raise ValueError(
            f"it has {scales.dtype}{list(scales.shape)} for the scales of 4-bit floats"
        )
    tags = scales.view(torch.uint8)
    if tags.max() >= not_a_number:
        raise ValueError("its scales are not all finite and positive")
    overall = _overall_scale(parts).expand(outputs) if is_nvfp4 else None

    def read_rows(rows: torch.Tensor) -> Parts:
        before_read(stored)
        codes = bit_fields(stored.index_select(0, rows), 4)
        if overall is None:
            return Parts(in_blocks(codes, group), tags[rows, :, None])
        return nvfp4_parts(codes, tags[rows], overall[rows])

    kind = formats.NVFP4 if is_nvfp4 else formats.MXFP4
    return TaggedBlocks(name, kind, outputs, torch.arange(2 * width), read_rows, E2M1_DOUBLED)


def _overall_scale(parts: dict[str, torch.Tensor]) -> torch.Tensor:
    """ModelOpt stores a factor, and compressed-tensors a divisor."""
    if "weight_scale_2" in parts:
        return parts.pop("weight_scale_2").float().flatten()
    return parts.pop("weight_global_scale").float().flatten().reciprocal()
