"""Makes a function that launches kernels a PyTorch op, `torch.ops.cpu_backend.<name>`."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch

from cpu_backend.kernels import native

NAMESPACE = "cpu_backend"
_LIBRARY = torch.library.Library(NAMESPACE, "DEF")

# The plain function behind each op, which a recorder calls to see what the op launches.
IMPLEMENTATIONS: dict[object, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


def torch_op(name: str, mutates: Sequence[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        def shapes_only(*arguments: object, **keywords: object) -> object:
            with native.diverted(lambda op: None):
                return function(*arguments, **keywords)

        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _LIBRARY.impl(name, function, "CPU")
        torch.library.register_fake(f"{NAMESPACE}::{name}", shapes_only, lib=_LIBRARY)
        op = getattr(getattr(torch.ops, NAMESPACE), name).default
        IMPLEMENTATIONS[op] = function
        return cast(Function, op)

    return register


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """A view with the tokens first, where that only takes dropping a batch dimension of 1."""
    while x.ndim > 2 and x.shape[0] == 1:
        x = x[0]
    return x if x.ndim > 1 else x[None]


def with_unit_stride(x: torch.Tensor) -> torch.Tensor:
    """`x`, or a copy if its last dimension is not contiguous."""
    return x if x.stride(-1) == 1 else x.contiguous()
