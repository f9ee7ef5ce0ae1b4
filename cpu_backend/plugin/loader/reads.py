"""Counts how much of each tensor a model's loader reads, whatever it renames, cuts or joins."""

from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from cpu_backend.plugin.published.carrier import Carried


class ReadCounter(TorchDispatchMode):
    """A tensor is known by its memory, which its views share. It is not kept alive."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        """The elements that ops have read, by tensor name."""
        self._extents: WeakKeyDictionary[Any, list[tuple[str, range]]] = WeakKeyDictionary()

    def watch(self, name: str, tensor: torch.Tensor) -> None:
        for each in _in_memory(tensor):
            last = sum(
                (size - 1) * step for size, step in zip(each.shape, each.stride(), strict=True)
            )
            extent = range(each.data_ptr(), each.data_ptr() + (last + 1) * each.itemsize)
            self._extents.setdefault(each.untyped_storage(), []).append((name, extent))

    def names_of(self, tensor: torch.Tensor) -> list[str]:
        """The watched tensors of which this is a view. Pickles share memory among tied weights."""
        return [
            name
            for each in _in_memory(tensor)
            for name, extent in self._extents.get(each.untyped_storage(), ())
            if each.data_ptr() in extent
        ]

    def count(self, tensor: torch.Tensor) -> None:
        for name in self.names_of(tensor):
            self.counts[name] += tensor.numel()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        viewed = {each.untyped_storage() for each in _in_memory(result)}
        for tensor in _in_memory((args, kwargs)):
            if tensor.untyped_storage() not in viewed:
                self.count(tensor)
        return result


def _in_memory(values: object) -> list[torch.Tensor]:
    leaves = (
        each.content if isinstance(each, Carried) else each for each in pytree.tree_leaves(values)
    )
    return [
        each
        for each in leaves
        if isinstance(each, torch.Tensor)
        and each.is_cpu
        and each.layout == torch.strided
        and each.numel()
    ]
