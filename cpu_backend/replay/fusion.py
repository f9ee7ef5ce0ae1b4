"""Chains row kernels, so that a few tokens at a time go through all of them with no barrier.

Between two products, nearly every op treats each token on its own. One rule therefore fuses the
residual sum, the norm and the quantization of activations; the gate and that quantization; and
the rotary embedding, in whatever ops it is written, with the cache write.
"""

from dataclasses import replace
from typing import NamedTuple

from cpu_backend.kernels import pointwise
from cpu_backend.replay.graph import ONE, TOKENS, ZERO, Access, Graph, NativeOp, Op, Size, View


def fuse(graph: Graph) -> Graph:
    ops: list[Op] = []
    rows: Size | None = None  # Of the open chain.
    touched: dict[int, list[Access]] = {}
    for op in graph.ops:
        if not isinstance(op, NativeOp) or not op.is_row_op:
            ops.append(op)
            rows = None
            continue
        tidy = _tokens_first(op) if op.name in pointwise.FUNCTIONS else op
        accesses = list(tidy.accesses())
        own_rows = accesses[0].view.shape[0]
        chained = rows == own_rows and all(
            _commute(earlier, access, own_rows)
            for access in accesses
            for earlier in touched.get(access.view.buffer, ())
        )
        if not chained:
            rows, touched = own_rows, {}
        for access in accesses:
            touched.setdefault(access.view.buffer, []).append(access)
        ops.append(replace(tidy, chained=chained))
    return replace(graph, ops=ops)


def _commute(a: Access, b: Access, rows: Size) -> bool:
    """Whether what one does to a row cannot meet what the other does to another row."""
    if not (a.writes or b.writes):
        return True
    pitch = a.view.strides[0]
    alike = a.by_row and b.by_row and a.view.dtype == b.view.dtype and pitch == b.view.strides[0]
    if not alike or pitch.slope or pitch.base <= 0:
        return False
    first, second = (_first_row_span(access.view, rows) for access in (a, b))
    if first is None or second is None:
        return False
    return max(first.stop, second.stop) - min(first.start, second.start) <= pitch.base


def _first_row_span(view: View, rows: Size) -> range | None:
    """The elements that row 0 lies among, ignoring steps over whole planes of all the rows."""
    pitch = view.strides[0].base

    def whole_planes(step: Size) -> bool:
        return rows == TOKENS and step.base == 0 and step.slope % pitch == 0

    last = view.offset.base
    if view.offset.slope and not whole_planes(Size(0, view.offset.slope)):
        return None
    for size, stride in zip(view.shape[1:], view.strides[1:], strict=True):
        if size.slope or (stride.slope and not whole_planes(stride)):
            return None
        last += (size.base - 1) * stride.base
    return range(view.offset.base, last + 1)


class _Dim(NamedTuple):
    size: Size
    strides: tuple[Size, ...]  # One for each of the op's tensors.


def _tokens_first(op: NativeOp) -> NativeOp:
    """The same element-wise op with the tokens as its rows, and lines as long as they can be."""
    views = op.views()
    dims = [
        _Dim(size, tuple(view.strides[d] for view in views))
        for d, size in enumerate(views[0].shape)
        if size != ONE
    ]
    unit = _Dim(ONE, (ZERO,) * len(views))
    rows = next((dim for dim in dims if dim.size.slope), unit)
    if rows is not unit:
        dims.remove(rows)
        if rows.size.base == 0 and rows.size.slope > 1:  # Tokens times heads, flattened.
            dims.append(_Dim(Size(rows.size.slope), rows.strides))
            rows = _Dim(TOKENS, tuple(stride * rows.size.slope for stride in rows.strides))
    inner: list[_Dim] = []
    for dim in sorted(dims, key=lambda dim: (dim.strides[0].slope, dim.strides[0].base))[::-1]:
        spans = tuple(stride * dim.size.base for stride in dim.strides)
        if inner and not dim.size.slope and inner[-1].strides == spans:
            inner[-1] = _Dim(inner[-1].size * dim.size.base, dim.strides)
        else:
            inner.append(dim)
    dims = [rows, *(inner or [unit])]
    shape = tuple(dim.size for dim in dims)
    tensors = tuple(
        replace(view, shape=shape, strides=tuple(dim.strides[i] for dim in dims))
        for i, view in enumerate(views)
    )
    return replace(op, tensors=tensors)
