"""The formats of packed weights. csrc/kernels/weights.h has their layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

_LEAST_GROUP = 32


class Kind(NamedTuple):
    name: str
    bits: int
    """Of one code, without its share of a scale."""
    groups: tuple[int, ...] = ()
    """How many inputs may share a scale, for a kind that offers a choice."""
    block: int = 0
    """How many inputs are stored together, for any other quantized kind."""


FORMATS = (
    FLOAT32 := Kind("float32", 32),
    BFLOAT16 := Kind("bfloat16", 16),
    FLOAT16 := Kind("float16", 16),
    INT8 := Kind("int8", 8, block=256),
    INT4 := Kind("int4", 4, block=256),
    GRID8 := Kind("grid8", 8, (32, 64, 128, 256)),
    GRID4 := Kind("grid4", 4, (32, 64, 128, 256)),
    FLOAT8 := Kind("float8", 8, (128,)),
    Q4_0 := Kind("q4_0", 4, block=32),
    Q4_1 := Kind("q4_1", 4, block=32),
    Q5_0 := Kind("q5_0", 5, block=32),
    Q5_1 := Kind("q5_1", 5, block=32),
    Q8_0 := Kind("q8_0", 8, block=32),
    Q2_K := Kind("q2_k", 2, block=256),
    Q3_K := Kind("q3_k", 3, block=256),
    Q4_K := Kind("q4_k", 4, block=256),
    Q5_K := Kind("q5_k", 5, block=256),
    Q6_K := Kind("q6_k", 6, block=256),
    TABLE32 := Kind("table32", 4, block=32),
    TABLE16 := Kind("table16", 4, block=32),
    IQ4_XS := Kind("iq4_xs", 4, block=256),
    MXFP4 := Kind("mxfp4", 4, block=32),
    NVFP4 := Kind("nvfp4", 4, block=256),
)
"""The table of formats, in the order of `Formats` in weights.h."""
_BY_NAME = {kind.name: kind for kind in FORMATS}


@dataclass(frozen=True)
class Format:
    kind: Kind
    group: int = 0
    slots: int = 0
    """How many places the inputs are sorted into, or 0 if they keep their order."""

    @classmethod
    def of(cls, dtype: torch.dtype, bits: int | None) -> "Format":
        name = str(dtype).removeprefix("torch.")
        if not dtype.is_floating_point or name not in _BY_NAME:
            raise ValueError(f"weights must be float32, bfloat16 or float16, not {dtype}")
        if bits not in (None, 8, 4):
            raise ValueError(f"weights can be quantized to 8 or 4 bits, not {bits}")
        return cls(_BY_NAME[name if bits is None else f"int{bits}"])

    @property
    def name(self) -> str:
        has_numbers = self.group or self.slots
        return f"{self.kind.name}/{self.group}/{self.slots}" if has_numbers else self.kind.name

    @property
    def word(self) -> int:
        """The format as the kernels take it."""
        shift = (self.group // _LEAST_GROUP).bit_length() - 1 if self.group else 0
        return FORMATS.index(self.kind) | shift << 8 | self.slots << 16

    @property
    def is_quantized(self) -> bool:
        return self.kind.bits < 16


class Segment(NamedTuple):
    """Consecutive outputs of a matrix that share a format, such as the keys of a fused QKV."""

    format: Format
    outputs: int


def layout_name(segments: Sequence[Segment]) -> str:
    """Such as `int4`, or `grid4/128/0:256+float16:128` for two segments."""
    if len(segments) == 1:
        return segments[0].format.name
    return "+".join(f"{form.name}:{outputs}" for form, outputs in segments)


def parse_layout(name: str, outputs: int) -> tuple[Segment, ...]:
    """The inverse of layout_name(), for a matrix with so many outputs."""
    segments = []
    for part in name.split("+"):
        form, _, count = part.partition(":")
        kind, *numbers = form.split("/")
        segments.append(Segment(Format(_BY_NAME[kind], *map(int, numbers)), int(count or outputs)))
    return tuple(segments)
