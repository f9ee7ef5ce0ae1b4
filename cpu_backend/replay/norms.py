"""Finds RMS norms, and leaves their division to the products that read them.

A norm needs a whole token, so in decoding one thread would run it while all others wait. Without
its division, each thread does the part that it has just computed.
"""

from dataclasses import replace

import torch

from cpu_backend.replay.graph import ONE, ZERO, Graph, NativeOp, Size, View
from cpu_backend.replay.uses import Use, Uses, dimensions, same_elements

_VALUES_IN_A_SUM = 64
_SQUARES_PLACE = {"matmul": 4, "grouped_matmul": 5}  # Among the op's tensors.

Changes = dict[int, NativeOp | None]


def _changed(graph: Graph, changes: Changes) -> Graph:
    ops = (changes.get(at, op) for at, op in enumerate(graph.ops))
    return replace(graph, ops=[op for op in ops if op])


def recognize(graph: Graph) -> Graph:
    """Makes one op of x * rsqrt(mean(x * x) + epsilon), and of its product with a weight."""
    uses, changes = Uses(graph), Changes()
    for at, op in enumerate(graph.ops):
        if isinstance(op, NativeOp) and op.name == "mul":
            changes |= _norm_from(at, op, uses)
    return _changed(graph, changes)


def _norm_from(at: int, first: NativeOp, uses: Uses) -> Changes:
    steps, ops = [Use(at, first, first.views()[0], True)], [first]
    for name in ("mean", "add", "rsqrt", "mul", "mul"):
        out = ops[-1].views()[0]
        readers = uses.readers(out)
        reader = readers[0].op if len(readers) == 1 else None
        if reader is None or reader.name != name or out.dtype != torch.float32:
            break
        # The first product takes one value for each line.
        seen = _without_columns(readers[0].view) if len(steps) == 4 else readers[0].view
        if not same_elements(seen, out):
            break
        steps.append(readers[0])
        ops.append(reader)
    if len(ops) < 5:
        return {}
    squaring, _, add, rsqrt, scaling, *weighing = ops
    x = _other_operand(scaling, steps[4].view)
    is_norm = (
        len(squaring.views()) == 3
        and all(same_elements(x, factor) for factor in squaring.views()[1:])
        and (len(add.floats), rsqrt.floats) == (1, (1.0,))
        and x.shape[-1] == squaring.views()[0].shape[-1] == steps[1].view.shape[-1]
        and x.dtype.is_floating_point
        and uses.is_final(x, at)
    )
    if not is_norm:
        return {}
    factor = _other_operand(weighing[0], steps[5].view) if weighing else None
    weight = _vector(factor, x) if factor and factor != steps[5].view else None
    last = 5 if weight else 4
    out = ops[last].views()[0]
    if out.shape != x.shape or not all(view.strides[-1] == ONE for view in (out, x)):
        return {}
    changes: Changes = dict.fromkeys(step.at for step in steps[:last])
    return changes | {steps[last].at: NativeOp("rms_norm", (out, x, weight, None), (), add.floats)}


def _other_operand(op: NativeOp, known: View) -> View:
    return next((view for view in op.views()[1:] if view != known), known)


def _without_columns(view: View) -> View:
    repeats = view.strides[-1] == ZERO
    return replace(view, shape=view.shape[:-1], strides=view.strides[:-1]) if repeats else view


def _vector(view: View, x: View) -> View | None:
    """The one line that the view repeats for every line of x."""
    line = replace(view, shape=view.shape[-1:], strides=view.strides[-1:])
    moving = [dim for dim in dimensions(view) if dim[1] != ZERO]
    fits = view.shape == x.shape and moving == dimensions(line) == [(x.shape[-1], ONE)]
    return line if fits and view.dtype.is_floating_point else None


def defer(graph: Graph) -> Graph:
    uses, changes, buffers = Uses(graph), Changes(), list(graph.buffers)
    for at, op in enumerate(graph.ops):
        if not isinstance(op, NativeOp) or op.name != "rms_norm" or any(op.tensors[3:]):
            continue
        (out, x), weight = op.views()[:2], op.tensors[2]
        rows, width = out.shape[0], out.shape[-1]
        fits = len(out.shape) == 2 and not width.slope and width.base % _VALUES_IN_A_SUM == 0
        if not fits or out.dtype != torch.float32 or not (products := _products_of(out, uses)):
            continue
        sums = Size(width.base // _VALUES_IN_A_SUM)
        squares = View(len(buffers), torch.float32, ZERO, (rows, sums), (sums, ONE))
        buffers.append(rows * (sums.base * torch.float32.itemsize))
        changes[at] = NativeOp("deferred_rms_norm", (out, x, squares, weight), (), ())
        for place, product in products.items():
            tensors = (*product.tensors, None)[: _SQUARES_PLACE[product.name]]
            changes[place] = replace(product, tensors=(*tensors, squares), floats=op.floats)
    return replace(_changed(graph, changes), buffers=buffers)


def _products_of(out: View, uses: Uses) -> dict[int, NativeOp]:
    """Those that multiply its rows, by their place. None, if anything else reads it."""
    products: list[Use] = []
    for use in uses.readers(out):
        if use.op is None or use.op.name not in ("prepare", "grouped_matmul"):
            return {}
        seen = use.view
        if use.op.name == "prepare":
            own = uses.readers(use.op.views()[1])
        else:  # Every expert of a token gets the same line.
            own = (
                [use]
                if seen == use.op.tensors[1] and (seen.strides[1] == ZERO or seen.shape[1] == ONE)
                else []
            )
            seen = replace(seen, shape=seen.shape[::2], strides=seen.strides[::2])
        if not own or seen.shape != out.shape or not same_elements(seen, out):
            return {}
        products += own
    return {use.at: use.op for use in products if use.op}
