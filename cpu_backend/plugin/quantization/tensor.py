"""Takes quantized weights through a model's own loader, which joins, shards and reorders them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from cpu_backend.kernels import repack
from cpu_backend.kernels.repack import Source

aten = torch.ops.aten

Receiver = Callable[[torch.Tensor, "QuantizedTensor"], bool]
"""Gets the arguments of `view_of_a_parameter.copy_(quantized)`, and says if it took the codes."""
_receiver: ContextVar[Receiver | None] = ContextVar("receiver", default=None)


@contextmanager
def received_by(receiver: Receiver) -> Iterator[None]:
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


class QuantizedTensor(torch.Tensor):
    """Looks like a float tensor, but only refers to rows of blocks of codes.

    It stays quantized while whole rows are moved, or inputs are chosen. Any other op sees its
    values. The inputs lie along `input_dim`, and `row_index` has size 1 there: see kernels/repack.
    """

    sources: tuple[Source, ...]
    row_index: torch.Tensor
    input_dim: int
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, sources: Sequence[Source], row_index: torch.Tensor, input_dim: int, dtype: torch.dtype
    ) -> Self:
        shape = _with(row_index.shape, input_dim, len(sources[0].columns))
        self = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=row_index.device)
        self.sources, self.row_index, self.input_dim = tuple(sources), row_index, input_dim
        return self

    @classmethod
    def of(cls, source: Source, dtype: torch.dtype, stack: Sequence[int] = ()) -> Self:
        """With `stack`, the source has the rows of several matrices, one after the other."""
        index = torch.arange(source.outputs).view(*stack, -1, 1)
        return cls([source], index, index.ndim - 1, dtype)

    def named(self, name: str) -> Self:
        sources = [replace(source, name=name) for source in self.sources]
        return type(self)(sources, self.row_index, self.input_dim, self.dtype)

    def dequantized(self) -> torch.Tensor:
        index = self.row_index.movedim(self.input_dim, -1)
        values = torch.empty((*index.shape[:-1], self.shape[self.input_dim]), dtype=self.dtype)
        repack.dequantize(self.sources, index.flatten(), values.view(-1, values.shape[-1]))
        return values.movedim(-1, self.input_dim).contiguous()

    def weights_by_name(self) -> Counter[str]:
        """How many of its weights come from each tensor of the checkpoint."""
        rows = repack.sources_of(self.row_index).flatten().bincount(minlength=len(self.sources))
        counts: Counter[str] = Counter()
        for source, count in zip(self.sources, rows.tolist(), strict=True):
            counts[source.name] += count * self.shape[self.input_dim]
        return counts

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is aten.copy_.default and not isinstance(args[0], cls):
            receiver = _receiver.get()
            if receiver is not None and receiver(args[0], args[1]):
                return args[0]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"The loader edits a quantized weight in place, with {func}")
        if (moved := _move(func, args, kwargs)) is not None:
            return moved
        args, kwargs = pytree.tree_map_only(cls, cls.dequantized, (args, kwargs))
        return func(*args, **kwargs)


def _move(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """The op's result as quantized tensors, or None if it would mix the inputs with the rows."""
    op, first = func.overloadpacket, args[0]
    if op in (aten.cat, aten.stack):
        return _join(op, *args, **kwargs)
    if not isinstance(first, QuantizedTensor) or func is aten.view.dtype:
        return None
    if op is aten.clone:
        return _reshape(first, first.shape)
    if op in (aten.view, aten._unsafe_view, aten.reshape):
        return _reshape(first, torch.empty(first.shape, device="meta").view(args[1]).shape)
    if op is aten.index_select:
        return _select(first, *args[1:])
    if op is aten.index and all(each is None for each in args[1][:-1]):
        return _select(first, len(args[1]) - 1, args[1][-1])
    if func.is_view and op not in (aten.as_strided, aten.to, aten.flatten, aten.unflatten):
        return _view(first, lambda tensor: func(tensor, *args[1:], **kwargs))
    return None


def _view(tensor: QuantizedTensor, view: Callable[[torch.Tensor], object]) -> object:
    """Applies the view to every weight's row and input number, which take no memory to expand."""
    width = tensor.shape[tensor.input_dim]
    inputs = torch.arange(width).view(_with([1] * tensor.ndim, tensor.input_dim, width))
    all_rows, structure = pytree.tree_flatten(view(tensor.row_index.expand(tensor.shape)))
    all_inputs = pytree.tree_leaves(view(inputs.expand(tensor.shape)))
    results = []
    for rows, kept in zip(all_rows, all_inputs, strict=True):
        dims = [dim for dim in range(kept.ndim) if kept.shape[dim] > 1 and kept.stride(dim)]
        if len(dims) != 1 or rows.stride(dims[0]) or not kept.numel():
            return None
        start, step = int(kept.storage_offset()), kept.stride(dims[0])
        cut = slice(start, start + step * kept.shape[dims[0]], step)
        is_whole = kept.shape[dims[0]] == width
        sources, index = repack.without_unused(tensor.sources, rows.narrow(dims[0], 0, 1))
        sources = [source if is_whole else source.cut(cut) for source in sources]
        results.append(QuantizedTensor(sources, index, dims[0], tensor.dtype))
    return pytree.tree_unflatten(results, structure)


def _reshape(tensor: QuantizedTensor, shape: Sequence[int]) -> QuantizedTensor | None:
    before, width = math.prod(tensor.shape[: tensor.input_dim]), tensor.shape[tensor.input_dim]
    for dim, size in enumerate(shape):
        if size == width and math.prod(shape[:dim]) == before:
            index = tensor.row_index.reshape(_with(shape, dim, 1))
            return QuantizedTensor(tensor.sources, index, dim, tensor.dtype)
    return None


def _select(tensor: QuantizedTensor, dim: int, ids: torch.Tensor) -> QuantizedTensor | None:
    dim %= tensor.ndim
    if ids.ndim != 1:
        return None
    if dim == tensor.input_dim:
        sources = [source.cut(ids) for source in tensor.sources]
        is_once = 0 < len(sources[0].columns.unique()) == len(ids)
        return QuantizedTensor(sources, tensor.row_index, dim, tensor.dtype) if is_once else None
    index = tensor.row_index.movedim(dim, 0)[ids].movedim(0, dim)
    return QuantizedTensor(tensor.sources, index, tensor.input_dim, tensor.dtype)


def _join(op: object, tensors: Sequence[torch.Tensor], dim: int = 0) -> QuantizedTensor | None:
    parts = [each for each in tensors if isinstance(each, QuantizedTensor)]
    layouts = {(each.input_dim, each.shape[each.input_dim]) for each in parts}
    if len(parts) < len(tensors) or len(layouts) > 1:
        return None
    sources: list[Source] = []
    indices = []
    for part in parts:
        indices.append(repack.renumbered(part.row_index, len(sources)))
        sources += part.sources
    input_dim, ndim, dtype = parts[0].input_dim, parts[0].ndim, parts[0].dtype
    if op is aten.stack:
        input_dim += dim % (ndim + 1) <= input_dim
        return QuantizedTensor(sources, torch.stack(indices, dim), input_dim, dtype)
    if dim % ndim == input_dim:
        return None
    return QuantizedTensor(sources, torch.cat(indices, dim), input_dim, dtype)


def _with(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return *shape[:dim], size, *shape[dim + 1 :]
