"""A graph as JSON values, for another process to run on its own tensors of the same names."""

from collections.abc import Mapping
from typing import Any

import torch

from cpu_backend.replay.graph import ZERO, Graph, NativeOp, Size, View

Tensors = Mapping[str, torch.Tensor]


class Unportable(Exception):
    """The graph cannot be moved between processes, for the reason given."""


def export(graph: Graph, tensors: Tensors) -> dict[str, Any]:
    """`tensors` must cover all that the graph reads or writes, besides its temporaries."""
    by_storage: dict[torch.UntypedStorage, list[str]] = {}
    for name, tensor in tensors.items():
        by_storage.setdefault(tensor.untyped_storage(), []).append(name)
    numbers: dict[View, int] = {}

    def number(view: View | None) -> int | None:
        return None if view is None else numbers.setdefault(view, len(numbers))

    def describe(view: View) -> list[Any]:
        buffer = graph.buffers[view.buffer]
        if isinstance(buffer, Size):
            return [view.buffer, *_geometry(view, 0)]
        start = view.offset.base * view.dtype.itemsize
        for name in by_storage.get(buffer, ()):
            tensor = tensors[name]
            if view == _whole(view.buffer, tensor):
                return [name]
            if start in _extent(tensor):
                return [name, *_geometry(view, _extent(tensor).start), _layout(tensor)]
        raise Unportable(f"it uses a {view.dtype} tensor that has no name")

    ops = []
    for op in graph.ops:
        if not isinstance(op, NativeOp):
            raise Unportable(f"PyTorch runs {op.function.name()} in it")
        ints = [_pair(size) for size in op.ints]
        ops.append([op.name, list(map(number, op.tensors)), ints, list(op.floats), op.chained])
    if not isinstance(graph.result, View | None):
        raise Unportable("its result is not one tensor")
    return {
        "ops": ops,
        "result": number(graph.result),
        "views": [describe(view) for view in numbers],
        "temporaries": [_pair(b if isinstance(b, Size) else ZERO) for b in graph.buffers],
    }


def restore(exported: Mapping[str, Any], tensors: Tensors) -> Graph:
    """A tensor that is only ever used whole, as a KV cache is, may have changed its size."""
    buffers: list[Size | torch.UntypedStorage] = [Size(*each) for each in exported["temporaries"]]

    def realize(place: int | str, *geometry: Any) -> View:
        if isinstance(place, int):
            return _view(place, 0, *geometry)
        tensor = tensors.get(place)
        if tensor is None or (geometry and geometry[-1] != _layout(tensor)):
            raise Unportable(f"{place} is not as it was")
        buffers.append(tensor.untyped_storage())
        if not geometry:
            return _whole(len(buffers) - 1, tensor)
        return _view(len(buffers) - 1, _extent(tensor).start, *geometry[:-1])

    views = [realize(*each) for each in exported["views"]]
    ops = [
        NativeOp(
            name,
            tuple(None if number is None else views[number] for number in numbers),
            tuple(Size(*each) for each in ints),
            tuple(floats),
            chained,
        )
        for name, numbers, ints, floats, chained in exported["ops"]
    ]
    result = exported["result"]
    return Graph(ops, None if result is None else views[result], buffers)


def _whole(buffer: int, tensor: torch.Tensor) -> View:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    strides = tuple(ZERO if size == 1 else Size(stride) for size, stride in sizes)
    offset = Size(int(tensor.storage_offset()))
    return View(buffer, tensor.dtype, offset, tuple(map(Size, tensor.shape)), strides)


def _extent(tensor: torch.Tensor) -> range:
    """The bytes of its storage that a tensor spans."""
    first = int(tensor.storage_offset())
    last = first + sum(
        (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(first * tensor.itemsize, (last + 1) * tensor.itemsize)


def _layout(tensor: torch.Tensor) -> list[Any]:
    return [str(tensor.dtype), list(tensor.shape), list(tensor.stride())]


def _geometry(view: View, origin: int) -> list[Any]:
    offset = view.offset + Size(-origin // view.dtype.itemsize)
    dtype = str(view.dtype).removeprefix("torch.")
    return [dtype, _pair(offset), list(map(_pair, view.shape)), list(map(_pair, view.strides))]


def _view(buffer: int, origin: int, name: str, offset: Any, shape: Any, strides: Any) -> View:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise Unportable(f"{name} is not a dtype")
    start = Size(*offset) + Size(origin // dtype.itemsize)
    return View(buffer, dtype, start, *(tuple(Size(*s) for s in each) for each in (shape, strides)))


def _pair(size: Size) -> list[int]:
    return [size.base, size.slope]
