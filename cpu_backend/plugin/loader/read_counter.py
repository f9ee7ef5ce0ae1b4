"""Counts how much of each tensor a model's loader reads, whatever it renames, cuts or joins."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from cpu_backend.plugin.quantization.tensor import QuantizedTensor


class ReadCounter(TorchDispatchMode):
    """A tensor is known by its memory, which its views share. It is not kept alive.

    A quantized one knows the names of its sources. `on_write` is called before an op writes to a
    watched tensor.
    """

    def __init__(self, on_write: Callable[[], None]) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        """The elements that ops have read, by tensor name."""
        self._on_write = on_write
        self._extents: WeakKeyDictionary[torch.UntypedStorage, list[tuple[str, range]]]
        self._extents = WeakKeyDictionary()

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        for each in _in_memory(tensor):
            last = sum(
                (size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True)
            )
            extent = range(each.data_ptr(), each.data_ptr() + (last + 1) * each.itemsize)
            self._extents.setdefault(each.untyped_storage(), []).append((name, extent))

    def names_of(self, tensor: torch.Tensor) -> list[str]:
        """The watched tensors of which this is a view. Pickles share memory among tied weights."""
        if isinstance(tensor, QuantizedTensor):
            return list(tensor.weights_by_name())
        return [
            name
            for each in _in_memory(tensor)
            for name, extent in self._extents.get(each.untyped_storage(), ())
            if each.data_ptr() in extent
        ]

    def count(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, QuantizedTensor):
            self.counts.update(tensor.weights_by_name())
        else:
            self.counts.update(dict.fromkeys(self.names_of(tensor), tensor.numel()))

    def __torch_dispatch__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        written = (
            (kwargs.get("out") if "out" in kwargs else args[0]) if func._schema.is_mutable else ()
        )
        if any(each.untyped_storage() in self._extents for each in _in_memory(written)):
            self._on_write()
        result = func(*args, **kwargs)
        viewed = {each.untyped_storage() for each in _in_memory(result)}
        for tensor in _in_memory((args, kwargs)):
            if tensor.untyped_storage() not in viewed:
                self.count(tensor)
        if not _quantized(result):  # Moving codes reads none of them.
            for tensor in _quantized((args, kwargs)):
                self.count(tensor)
        return result


def _quantized(values: object) -> list[torch.Tensor]:
    return [each for each in pytree.tree_leaves(values) if isinstance(each, QuantizedTensor)]


def _in_memory(values: object) -> list[torch.Tensor]:
    return [
        each
        for each in pytree.tree_leaves(values)
        if isinstance(each, torch.Tensor)
        and not isinstance(each, QuantizedTensor)
        and each.is_cpu
        and each.layout == torch.strided
        and each.numel()
    ]
