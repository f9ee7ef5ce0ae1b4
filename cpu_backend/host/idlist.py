"""Lists of CPU and node ids, as the kernel prints them and as people type them."""

import re
from collections.abc import Iterable

# Far above any kernel's NR_CPUS, and small enough that a range expands at once.
MAX_ID = 65535

_ITEM = re.compile(r"([0-9]+)(?:-([0-9]+)(?::([0-9]+))?)?")


def parse_ids(text: str) -> tuple[int, ...]:
    """Expand `0-3, 8` or taskset's `0-6:2`, keeping the order. Raises ValueError with the cause."""
    ids: dict[int, None] = {}
    for item in re.sub(r"\s*-\s*", "-", text).replace(",", " ").split():
        match = _ITEM.fullmatch(item)
        if match is None:
            raise ValueError(f"{item!r} is neither a number nor a range")
        first, last, stride = int(match[1]), int(match[2] or match[1]), int(match[3] or 1)
        if last < first:
            raise ValueError(f"the range {item} runs backwards")
        if last > MAX_ID:
            raise ValueError(f"no machine has an id as high as {last}")
        if stride == 0:
            raise ValueError(f"the range {item} has a stride of zero")
        ids.update(dict.fromkeys(range(first, last + 1, stride)))
    return tuple(ids)


def parse_mask(text: str) -> tuple[int, ...]:
    """The set bits of a kernel bitmap such as `00000001,0000ffff`."""
    mask = int(text.replace(",", ""), 16)
    return tuple(bit for bit in range(mask.bit_length()) if mask >> bit & 1)


def format_ids(ids: Iterable[int]) -> str:
    """The shortest kernel-style list, such as `0-3,8`."""
    runs: list[list[int]] = []
    for value in sorted(set(ids)):
        if runs and runs[-1][1] == value - 1:
            runs[-1][1] = value
        else:
            runs.append([value, value])
    return ",".join(str(a) if a == b else f"{a}-{b}" for a, b in runs) or "none"
