"""How packed weights are stored. csrc/kernels/weights.h has the layouts."""

from dataclasses import dataclass
from enum import IntEnum

import torch

GROUPS = (32, 64, 128, 256)
"""How many inputs may share a scale in a grid. FLOAT8 has only 128."""


class Kind(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    INT8 = 3
    INT4 = 4
    # These hold the weights of a checkpoint that is already quantized.
    GRID8 = 5
    GRID4 = 6
    FLOAT8 = 7


@dataclass(frozen=True)
class Format:
    kind: Kind
    group: int = 0
    slots: int = 0
    """How many places the inputs are sorted into, or 0 if they keep their order."""

    @classmethod
    def of(cls, dtype: torch.dtype, bits: int | None) -> "Format":
        name = str(dtype).removeprefix("torch.").upper()
        if not dtype.is_floating_point or name not in Kind.__members__:
            raise ValueError(f"weights must be float32, bfloat16 or float16, not {dtype}")
        if bits not in (None, 8, 4):
            raise ValueError(f"weights can be quantized to 8 or 4 bits, not {bits}")
        return cls(Kind[name if bits is None else f"INT{bits}"])

    @classmethod
    def named(cls, name: str) -> "Format":
        kind, *numbers = name.split("/")
        return cls(Kind[kind.upper()], *map(int, numbers))

    @property
    def name(self) -> str:
        return self.kind.name.lower() + f"/{self.group}/{self.slots}" * bool(self.group)

    @property
    def word(self) -> int:
        """As the kernels take it."""
        return self.kind + 16 * GROUPS.index(self.group or GROUPS[0]) + 64 * self.slots

    @property
    def is_quantized(self) -> bool:
        return self.kind >= Kind.INT8
