"""Gives temporaries places in one arena, reusing them so that activations stay in cache.

Offsets grow with the token count just as sizes do, so a small step is compact too.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

from cpu_backend.replay.graph import ZERO, Graph, NativeOp, Size, views_in

_ALIGNMENT = 64
_MOST_WASTE = 4


@dataclass(frozen=True)
class Layout:
    offsets: dict[int, Size]  # In bytes, for each temporary.
    size: Size


def lay_out(graph: Graph) -> Layout:
    # Ops that overlap in time count as one stage: a chain, or team ops and their epilogue.
    stages: list[list[int]] = []
    has_epilogue = False
    for op in graph.ops:
        if not (isinstance(op, NativeOp) and (op.chained or (op.is_row_op and has_epilogue))):
            stages.append([])
            has_epilogue = isinstance(op, NativeOp) and not op.is_row_op
        stages[-1] += (view.buffer for view in op.views())
    stages.append([view.buffer for view in views_in(graph.result)])
    last_use = {buffer: i for i, stage in enumerate(stages) for buffer in stage}

    slots: list[Size] = []
    slot_of: dict[int, int] = {}
    free: list[int] = []
    released = defaultdict(list)
    for i, stage in enumerate(stages):
        for buffer in stage:
            size = graph.buffers[buffer]
            if isinstance(size, Size) and buffer not in slot_of:
                slot_of[buffer] = _take(slots, free, Size(_align(size.base), _align(size.slope)))
                released[last_use[buffer]].append(slot_of[buffer])
        free += released.pop(i, ())
    starts = list(accumulate(slots, initial=ZERO))
    return Layout({buffer: starts[slot] for buffer, slot in slot_of.items()}, starts[-1])


def _take(slots: list[Size], free: list[int], size: Size) -> int:
    """The tightest free slot, the latest freed among equals, or else a new one."""
    fitting = [
        slot
        for slot in reversed(free)
        if slots[slot].base >= size.base
        and size.slope <= slots[slot].slope <= _MOST_WASTE * size.slope
    ]
    if not fitting:
        slots.append(size)
        return len(slots) - 1
    best = min(fitting, key=lambda slot: slots[slot].at(1))
    free.remove(best)
    return best


def _align(size: int) -> int:
    return max(0, size + -size % _ALIGNMENT)
