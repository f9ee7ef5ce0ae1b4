"""A recorded step as plain data: ops over views of buffers, with sizes that follow the tokens."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from cpu_backend.kernels import library


class Unrecordable(Exception):
    """The step cannot be replayed safely, for the reason given. It can still run eagerly."""


class CustomOps(NamedTuple):
    """The custom ops that a step may call. Any other makes it unrecordable."""

    python: tuple[str, ...] = ()
    """Namespaces of those written in Python. The recording looks inside them."""
    opaque: Mapping[Any, Callable[..., Any]] = {}
    """For an op that depends on nothing but its arguments, the function that each replay calls."""


@dataclass(frozen=True, slots=True)
class Size:
    """base + slope * tokens."""

    base: int
    slope: int = 0

    def at(self, tokens: int) -> int:
        return self.base + self.slope * tokens

    def __add__(self, other: "Size") -> "Size":
        return Size(self.base + other.base, self.slope + other.slope)

    def __mul__(self, factor: int) -> "Size":
        return Size(self.base * factor, self.slope * factor)


ZERO, ONE, TOKENS = Size(0), Size(1), Size(0, 1)


@dataclass(frozen=True, slots=True)
class View:
    """A tensor, as a place in a buffer. Offset and strides count elements."""

    buffer: int
    dtype: torch.dtype
    offset: Size
    shape: tuple[Size, ...]
    strides: tuple[Size, ...]


class Access(NamedTuple):
    view: View
    writes: bool
    by_row: bool  # A row kernel touches only the rows that it is asked for.


@dataclass(frozen=True)
class NativeOp:
    name: str
    tensors: tuple[View | None, ...]
    ints: tuple[Size, ...]
    floats: tuple[float, ...]
    # A row op runs in one pass with the op before it, and a product in one phase.
    chained: bool = False

    @property
    def is_row_op(self) -> bool:
        return library.kernel(self.name).row_tensors > 0

    def accesses(self) -> Iterator[Access]:
        kernel = library.kernel(self.name)
        for i, view in enumerate(self.tensors):
            if view is not None:
                yield Access(view, bool(kernel.writes >> i & 1), i < kernel.row_tensors)

    def views(self) -> list[View]:
        return [view for view in self.tensors if view is not None]


@dataclass(frozen=True)
class ForeignOp:
    """An op that PyTorch runs. Its arguments hold a View for each tensor, a Size for each int."""

    function: Any
    arguments: Any  # (args, kwargs)
    results: tuple[View | None, ...]  # Where each new tensor goes.
    direct: Callable[..., Any] | None = None  # What to call in place of the dispatcher.

    def views(self) -> list[View]:
        return views_in((self.arguments, self.results))


Op = NativeOp | ForeignOp


@dataclass(frozen=True)
class Graph:
    ops: Sequence[Op]
    result: Any  # What the step returns, with a View for each tensor.
    # Each buffer is the bytes of a temporary, or storage that outlives the step.
    buffers: Sequence[Size | torch.UntypedStorage]


def views_in(tree: Any) -> list[View]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, View)]
