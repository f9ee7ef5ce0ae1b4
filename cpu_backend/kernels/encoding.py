"""Writes ops as the words that csrc/runtime/program.h reads."""

import struct
from collections.abc import Sequence
from typing import TypeVar

import torch

from cpu_backend.kernels import library

_ORDER = "float32 bfloat16 float16 int32 int64 uint8 float64 bool"
DTYPES = {getattr(torch, name): code for code, name in enumerate(_ORDER.split())}
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
MAX_DIMS = 6
ABSENT = (0, 0, 0)

# An int, or in a recording a size that grows with the token count.
Word = TypeVar("Word")


def tensor_words(
    address: Word, dtype: torch.dtype, shape: Sequence[Word], strides: Sequence[Word]
) -> tuple[Word | int, ...]:
    if dtype not in DTYPES:
        raise ValueError(f"no kernel takes a tensor of {dtype}")
    return (address, DTYPES[dtype], len(shape), *shape, *strides)


def op_words(
    name: str,
    tensors: Sequence[Sequence[Word | int]],
    ints: Sequence[Word | int],
    floats: Sequence[float],
    chained: bool = False,
) -> list[Word | int]:
    words: list[Word | int] = [library.kernel(name).word, int(chained)]
    words += (len(tensors), len(ints), len(floats))
    for tensor in tensors:
        words += tensor
    words += ints
    words += struct.unpack(f"{len(floats)}q", struct.pack(f"{len(floats)}d", *floats))
    return words
