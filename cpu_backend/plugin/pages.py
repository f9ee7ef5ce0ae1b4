"""Tensors whose memory comes straight from the operating system."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch


def untouched(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Zeros that take memory only as they are written, and give all of it back when freed.

    malloc promises neither: it may hand out used memory, and keep what is freed.
    """
    size = math.prod(shape) * dtype.itemsize
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)
