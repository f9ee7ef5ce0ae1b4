"""Who reads and who writes each buffer of a graph, for the passes that rewrite it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from cpu_backend.replay.graph import ONE, Graph, NativeOp, Size, View, views_in


class Use(NamedTuple):
    at: int
    """The op's place in the graph. The result comes after them all."""
    op: NativeOp | None
    """None stands for PyTorch or the caller, who may do anything with the view."""
    view: View
    writes: bool


class Uses:
    def __init__(self, graph: Graph) -> None:
        self._buffers = graph.buffers
        self._uses: dict[int, list[Use]] = defaultdict(list)
        for use in _list_uses(graph):
            self._uses[use.view.buffer].append(use)

    def of(self, view: View) -> list[Use]:
        """All those of its buffer, in order."""
        return self._uses[view.buffer]

    def is_private(self, view: View) -> bool:
        """Whether it is in a temporary that only kernels see."""
        is_temporary = isinstance(self._buffers[view.buffer], Size)
        return is_temporary and all(use.op for use in self.of(view))

    def readers(self, out: View) -> list[Use]:
        """Of what an op has written, if that is private and no other op writes beside it."""
        first, *later = self.of(out)
        usable = self.is_private(out) and first.writes and not any(use.writes for use in later)
        return later if usable else []

    def is_final(self, view: View, at: int) -> bool:
        """Whether it keeps its values from this op on."""
        first = at if isinstance(self._buffers[view.buffer], Size) else 0
        return not any(use.writes and use.at >= first for use in self.of(view))


def _list_uses(graph: Graph) -> Iterator[Use]:
    for at, op in enumerate(graph.ops):
        if isinstance(op, NativeOp):
            yield from (Use(at, op, access.view, access.writes) for access in op.accesses())
        else:
            yield from (Use(at, None, view, True) for view in op.views())
    yield from (Use(len(graph.ops), None, view, False) for view in views_in(graph.result))


def dimensions(view: View) -> list[tuple[Size, Size]]:
    """The size and stride of those that are longer than 1."""
    return [dim for dim in zip(view.shape, view.strides, strict=True) if dim[0] != ONE]


def same_elements(a: View, b: View) -> bool:
    """Whether they name the same ones, in the same order."""
    starts_alike = (a.buffer, a.dtype, a.offset) == (b.buffer, b.dtype, b.offset)
    return starts_alike and dimensions(a) == dimensions(b)


def with_views(op: NativeOp, change: Callable[[View], View]) -> NativeOp:
    return replace(op, tensors=tuple(view and change(view) for view in op.tensors))
