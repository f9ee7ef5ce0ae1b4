"""Runs a step at one token count and writes down what it does.

PyTorch's ops really run, so whatever a model computes once and keeps is right. Our kernels do not.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from cpu_backend.kernels import native
from cpu_backend.kernels.registration import IMPLEMENTATIONS
from cpu_backend.replay import lowering
from cpu_backend.replay.graph import (
    ZERO,
    CustomOps,
    ForeignOp,
    Graph,
    NativeOp,
    Op,
    Size,
    Unrecordable,
    View,
)

aten = torch.ops.aten
_ALLOCATIONS = {
    *(aten.empty, aten.empty_like, aten.empty_strided),
    *(aten.new_empty, aten.new_empty_strided),
}
_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_HOST_READS = {"tolist", "numpy", "__array__", "__dlpack__"}


def trace(step: Callable[[int], Any], tokens: int, custom_ops: CustomOps) -> tuple[Graph, set[int]]:
    """The graph, whose sizes are all fixed, and the buffers that the step made from literals."""
    tracer = _Tracer(custom_ops)
    with _HostReads(tracer.obstacles), tracer, native.diverted(tracer.add_native):
        result = step(tokens)
    # Collected and not raised, since the model might catch the exception or be left half updated.
    if tracer.obstacles:
        raise Unrecordable(tracer.obstacles[0])
    return Graph(tracer.ops, tree_map(tracer.describe, result), tracer.buffers), tracer.literals


class _HostReads(TorchFunctionMode):
    """Notices the reads of tensor values that never reach the dispatcher."""

    def __init__(self, obstacles: list[str]) -> None:
        super().__init__()
        self._obstacles = obstacles

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _HOST_READS:
            self._obstacles.append(f"it reads tensor values on the host ({func.__name__})")
        return func(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    def __init__(self, custom_ops: CustomOps) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.buffers: list[Size | torch.UntypedStorage] = []
        self.literals: set[int] = set()
        self.obstacles: list[str] = []
        self._custom_ops = custom_ops
        # Weak, so that temporaries are freed as in any step.
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is being compiled, and PyTorch's guard is slow.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if inner := self._body_of(func):
            with self:
                return inner(*args, **kwargs)
        if _depends_on_values(func, args):
            self.obstacles.append(f"it reads tensor values on the host ({func.name()})")
        inputs = {t.untyped_storage() for t in _tensors((args, kwargs))}
        with native.diverted(None):  # What an opaque op launches is its own affair.
            result = func(*args, **kwargs)
        new = [t for t in _tensors(result) if t.untyped_storage() not in inputs]
        for tensor in new:
            storage = tensor.untyped_storage()
            self._number(storage, Size(storage.nbytes()))
        if func.overloadpacket in _ALLOCATIONS:
            result.zero_()  # No kernel will fill it, and later ops may index by it.
        elif func is aten.lift_fresh.default:
            # The step gets a copy, so that it cannot alter the literal for later replays.
            self.literals.add(self._view(result).buffer)
            with self:
                return result.clone()
        elif self._does_work(func, bool(new)):
            self._add(func, args, kwargs, result, inputs)
        return result

    def _body_of(self, func: Any) -> Callable[..., Any] | None:
        """What to run in place of an op that is made of other ops."""
        if func in IMPLEMENTATIONS:
            return IMPLEMENTATIONS[func]
        if func in lowering.WHOLE:
            return None
        if func.has_kernel_for_dispatch_key(_COMPOSITE):
            return partial(func._op_dk, _COMPOSITE)
        if func.namespace in self._custom_ops.python:
            return partial(func.redispatch, torch.DispatchKeySet(torch.DispatchKey.CPU))
        return None

    def _does_work(self, func: Any, allocates: bool) -> bool:
        if func.namespace not in ("aten", "prim") and func not in self._custom_ops.opaque:
            self.obstacles.append(f"it calls {func.name()}, whose effects cannot be seen")
        if func.overloadpacket in (aten.resize_, aten.resize_as_, aten.set_):
            self.obstacles.append(f"it replaces a tensor's storage ({func.name()})")
        return allocates or (func._schema.is_mutable and torch.Tag.inplace_view not in func.tags)

    def _add(self, func: Any, args: Any, kwargs: Any, result: Any, inputs: set[Any]) -> None:
        if lowered := lowering.lower(func, args, kwargs, result):
            for op in lowered:
                self.add_native(op)
            return
        results = tuple(
            None if t.untyped_storage() in inputs else self._view(t) for t in _tensors(result)
        )
        arguments = tree_map(self.describe, (args, kwargs))
        self.ops.append(ForeignOp(func, arguments, results, self._custom_ops.opaque.get(func)))

    def add_native(self, op: native.Op) -> None:
        tensors = tuple(None if t is None else self._view(t) for t in op.tensors)
        ints = tuple(Size(int(i)) for i in op.ints)
        self.ops.append(NativeOp(op.name, tensors, ints, tuple(map(float, op.floats))))

    def describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._view(value)
        return Size(value) if type(value) is int else value

    def _view(self, tensor: torch.Tensor) -> View:
        storage = tensor.untyped_storage()
        # The stride of a dimension of size 1 is arbitrary, and so might not be linear.
        strides = tuple(
            ZERO if size == 1 else Size(stride)
            for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        )
        offset, shape = Size(int(tensor.storage_offset())), tuple(map(Size, tensor.shape))
        return View(self._number(storage, storage), tensor.dtype, offset, shape, strides)

    def _number(self, storage: torch.UntypedStorage, if_new: Size | torch.UntypedStorage) -> int:
        if storage not in self._numbers:
            self._numbers[storage] = len(self.buffers)
            self.buffers.append(if_new)
        return self._numbers[storage]


def _tensors(tree: Any) -> list[torch.Tensor]:
    if isinstance(tree, torch.Tensor):
        return [tree]
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _depends_on_values(func: Any, args: Any) -> bool:
    if func is aten.index.Tensor:  # Its shape follows the values only of a mask.
        return any(t.dtype in (torch.bool, torch.uint8) for t in _tensors(args[1]))
    return not _VALUE_DEPENDENT.isdisjoint(func.tags)
