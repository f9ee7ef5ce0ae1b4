"""Keeps activations in float32 between kernels, which is both faster and closer to the truth."""

from dataclasses import replace

import torch

from cpu_backend.replay.graph import ForeignOp, Graph, NativeOp, Op, Size, View, views_in


def widen_temporaries(graph: Graph) -> Graph:
    """Widens each 16-bit temporary that only kernels see. They take any float dtype."""
    dtypes: dict[int, set[torch.dtype]] = {}
    seen_outside = {view.buffer for view in views_in(graph.result)}
    for op in graph.ops:
        for view in op.views():
            dtypes.setdefault(view.buffer, set()).add(view.dtype)
            if isinstance(op, ForeignOp):
                seen_outside.add(view.buffer)
    buffers, widened = list(graph.buffers), set()
    for number, size in enumerate(graph.buffers):
        narrow = dtypes.get(number) in ({torch.bfloat16}, {torch.float16})
        if narrow and isinstance(size, Size) and number not in seen_outside:
            buffers[number] = size * 2
            widened.add(number)

    def widen_view(view: View | None) -> View | None:
        return replace(view, dtype=torch.float32) if view and view.buffer in widened else view

    def widen(op: Op) -> Op:
        if isinstance(op, NativeOp):
            return replace(op, tensors=tuple(map(widen_view, op.tensors)))
        return op

    return replace(graph, ops=[widen(op) for op in graph.ops], buffers=buffers)
