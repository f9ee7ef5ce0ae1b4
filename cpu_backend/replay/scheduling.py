"""Moves independent products into one phase, so that they share a barrier and the whole team.

A router and a shared expert are one such pair, and the segments of a fused matrix are another.
"""

from dataclasses import dataclass, field, replace
from math import gcd

from cpu_backend.kernels import pointwise
from cpu_backend.replay.graph import ONE, Graph, NativeOp, Op, View

_PRODUCTS = ("matmul", "grouped_matmul")
_MOST_PRODUCTS = 8  # Team::kMostOps.
# An op that moves further back keeps its result alive for longer, and out of the cache.
_REACH = 4


@dataclass
class _Stage:
    team_ops: list[NativeOp] = field(default_factory=list)
    row_ops: list[NativeOp] = field(default_factory=list)

    def must_precede(self, op: NativeOp) -> bool:
        return any(_conflict(earlier, op) for earlier in (*self.team_ops, *self.row_ops))

    def takes_a_product(self) -> bool:
        return 0 < len(self.team_ops) < _MOST_PRODUCTS and self.team_ops[0].name in _PRODUCTS

    def mixes_tokens(self) -> bool:
        return any(op.name not in _PRODUCTS for op in self.team_ops)

    def ops(self) -> list[NativeOp]:
        leading = (replace(op, chained=i > 0) for i, op in enumerate(self.team_ops))
        return [*leading, *self.row_ops]


def gather_products(graph: Graph) -> Graph:
    ops: list[Op] = []
    stages = [_Stage()]
    for op in graph.ops:
        if isinstance(op, NativeOp):
            _place(op, stages)
        else:
            ops += [*(each for stage in stages for each in stage.ops()), op]
            stages = [_Stage()]
    return replace(graph, ops=ops + [each for stage in stages for each in stage.ops()])


def _place(op: NativeOp, stages: list[_Stage]) -> None:
    near = stages[-_REACH:]
    awaited = next((i for i in reversed(range(len(near))) if near[i].must_precede(op)), -1)
    if op.is_row_op:  # It follows what it needs, or else stays where it is.
        if op.name in pointwise.FUNCTIONS and awaited >= 0:
            # Beside a convolution, a short chain is hidden. After a product, all would wait for it.
            awaited = max([awaited, *(i for i, stage in enumerate(near) if stage.mixes_tokens())])
        near[awaited].row_ops.append(op)
        return
    free = [stage for stage in near[awaited + 1 :] if stage.takes_a_product()]
    if free and op.name in _PRODUCTS:
        free[0].team_ops.append(op)
    else:
        stages.append(_Stage([op]))


def _conflict(a: NativeOp, b: NativeOp) -> bool:
    if {view.buffer for view in a.views()}.isdisjoint(view.buffer for view in b.views()):
        return False
    return any(
        x.view.buffer == y.view.buffer and (x.writes or y.writes) and not _apart(x.view, y.view)
        for x in a.accesses()
        for y in b.accesses()
    )


def _apart(a: View, b: View) -> bool:
    """Whether they are different columns of the same lines."""
    if a.dtype != b.dtype or any(v.strides[-1:] != (ONE,) or v.shape[-1].slope for v in (a, b)):
        return False
    steps = [n for v in (a, b) for step in v.strides[:-1] for n in (step.base, step.slope)]
    pitch = gcd(*steps, a.offset.slope, b.offset.slope)
    if pitch == 0:
        return False
    gap = (b.offset.base - a.offset.base) % pitch
    return a.shape[-1].base <= gap and gap + b.shape[-1].base <= pitch
