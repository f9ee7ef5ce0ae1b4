"""Keeps activations in few places. After a product, every other place has left the cache."""

from dataclasses import replace

import torch

from cpu_backend.kernels import encoding, pointwise
from cpu_backend.replay.graph import ZERO, Graph, NativeOp, Op, View
from cpu_backend.replay.uses import Uses, dimensions, same_elements, with_views

_WORK_IN_PLACE = {*pointwise.FUNCTIONS, "rms_norm", "layer_norm", "deferred_rms_norm"}


def drop_copies(graph: Graph) -> Graph:
    """Those who read a copy read its source. Most are casts that widening has made idle."""
    uses = Uses(graph)
    sources: dict[int, View] = {}

    def from_source(view: View) -> View:
        if (source := sources.get(view.buffer)) is None:
            return view
        offset = source.offset + view.offset
        return replace(view, buffer=source.buffer, dtype=source.dtype, offset=offset)

    ops: list[Op] = []
    for at, op in enumerate(graph.ops):
        if not isinstance(op, NativeOp):
            ops.append(op)
        elif op.name == "copy" and _is_needless(op, uses, at):
            out, source = op.views()
            sources[out.buffer] = from_source(source)
        else:
            ops.append(with_views(op, from_source))
    return replace(graph, ops=ops)


def _is_needless(copy: NativeOp, uses: Uses, at: int) -> bool:
    out, source = copy.views()
    readers = uses.readers(out)
    if not readers or out.offset != ZERO or dimensions(out) != dimensions(source):
        return False
    if not uses.is_final(source, at) or any(use.view.dtype != out.dtype for use in readers):
        return False
    if out.dtype == source.dtype:
        return True
    widens = out.dtype == torch.float32 and source.dtype in encoding.FLOATS
    names = {use.op.name for use in readers if use.op}
    return widens and names <= pointwise.FUNCTIONS - {"copy"}


def work_in_place(graph: Graph) -> Graph:
    """A row op writes over an operand that nobody needs after it, the most recent if it can."""
    uses = Uses(graph)
    homes: dict[int, int] = {}
    busy: set[int] = set()  # With the team ops, which run beside the row ops that follow them.

    def at_home(view: View) -> View:
        return replace(view, buffer=homes[view.buffer]) if view.buffer in homes else view

    def can_replace(out: View, operand: View, at: int) -> bool:
        own = uses.of(operand)
        return (
            uses.is_private(operand)
            and own[-1].at == at
            and operand.buffer not in busy
            and graph.buffers[operand.buffer] == graph.buffers[out.buffer]
            and all(
                same_elements(use.view, replace(out, buffer=operand.buffer))
                for use in own
                if use.at == at
            )
        )

    ops: list[Op] = []
    for at, op in enumerate(graph.ops):
        if not isinstance(op, NativeOp):
            ops.append(op)
            continue
        out, *operands = op.views()
        if not op.is_row_op:
            busy = {view.buffer for view in operands} | (busy if op.chained else set())
        elif op.name in _WORK_IN_PLACE and uses.is_private(out) and uses.of(out)[0].at == at:
            spent = [view for view in operands if can_replace(out, view, at)]
            if spent:
                latest = max(spent, key=lambda view: uses.of(view)[0].at)
                homes[out.buffer] = at_home(latest).buffer
        ops.append(with_views(op, at_home))
    return replace(graph, ops=ops)
