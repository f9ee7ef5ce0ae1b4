"""Takes quantized weights through a model's own loader, which joins, shards and reorders them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from cpu_backend.kernels import coded

aten = torch.ops.aten
_MOVES = {aten.cat, aten.clone, aten.index, aten.index_select, aten.stack, aten._unsafe_view}

Receiver = Callable[[torch.Tensor], torch.Tensor | None]
"""Given a view of a parameter, the place where coded weights for it go, if it takes them."""
_receiver: ContextVar[Receiver | None] = ContextVar("receiver", default=None)


@contextmanager
def received_by(receiver: Receiver) -> Iterator[None]:
    token = _receiver.set(receiver)
    try:
        yield
    finally:
        _receiver.reset(token)


class Carried(torch.Tensor):
    """Looks like a float tensor. It stays coded while only moved, and else becomes its values."""

    content: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, content: torch.Tensor, dtype: torch.dtype) -> Self:
        self = torch.Tensor._make_wrapper_subclass(
            cls,
            content.shape,
            content.stride(),
            content.storage_offset(),
            dtype=dtype,
            device=content.device,
        )
        self.content = content
        return self

    def plain(self) -> torch.Tensor:
        values = torch.zeros(self.shape, dtype=self.dtype)
        coded.add_values(self.content.contiguous(), values)
        return values

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = (args, kwargs or {})
        if func is aten.copy_.default and not isinstance(args[0], cls):
            receiver = _receiver.get()
            if receiver is not None and (place := receiver(args[0])) is not None:
                place.copy_(args[1].content)
                return args[0]
        floats = [
            each
            for each in pytree.tree_leaves(arguments)
            if isinstance(each, torch.Tensor) and each.is_floating_point()
        ]
        moves = (func.is_view and func is not aten.view.dtype) or func.overloadpacket in _MOVES
        if moves and all(isinstance(each, cls) for each in floats):
            args, kwargs = pytree.tree_map_only(cls, lambda each: each.content, arguments)
            moved = func(*args, **kwargs)
            return pytree.tree_map_only(torch.Tensor, lambda t: cls(t, floats[0].dtype), moved)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise NotImplementedError(f"The loader edits a quantized weight in place, with {func}")
        args, kwargs = pytree.tree_map_only(cls, cls.plain, arguments)
        return func(*args, **kwargs)
