"""From a step in Python to a program."""

from collections.abc import Callable
from typing import Any

import torch

from cpu_backend.replay import copies, fusion, norms, precision, scheduling, shapes, tracing
from cpu_backend.replay.graph import CustomOps, Unrecordable
from cpu_backend.replay.program import Program

MIN_TOKENS = 5
_REWRITES = (
    copies.drop_copies,
    norms.recognize,
    norms.defer,
    scheduling.gather_products,
    copies.work_in_place,
    fusion.fuse,
)


def record(
    step: Callable[[int], Any],
    max_tokens: int,
    custom_ops: CustomOps | None = None,
    widen: bool = True,
) -> Program:
    """Records `step(tokens)` for 1 to `max_tokens` tokens, or raises Unrecordable.

    The step must read its inputs from tensors that stay in place and hold valid values. With
    `widen`, 16-bit temporaries that only kernels see become float32.
    """
    if max_tokens < MIN_TOKENS:
        raise Unrecordable(f"its sizes cannot be inferred from fewer than {MIN_TOKENS} tokens")
    # A size of 1 is no guide, since PyTorch skips copies there. The largest count shows any
    # threshold at which the model takes another path.
    counts = (3, 4, max_tokens)
    with torch.inference_mode():
        step(counts[0])  # A first call may compute things that later ones reuse.
        traces = [tracing.trace(step, count, custom_ops or CustomOps()) for count in counts]
    graph = shapes.generalize([trace for trace, _ in traces], counts, literals=traces[0][1])
    if widen:
        graph = precision.widen_temporaries(graph)
    for rewrite in _REWRITES:
        graph = rewrite(graph)
    program = Program(graph, max_tokens)
    try:
        program(counts[0])
    except ValueError as error:
        raise Unrecordable(f"a kernel rejects it: {error}") from None
    return program
