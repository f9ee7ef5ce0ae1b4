"""Swaps the computation of one module, leaving its class and its weights alone.

vLLM's `register_oot` goes by exact class name. This also reaches subclasses, and the modules of
torch and Transformers.
"""

from collections.abc import Callable
from typing import TypeGuard, TypeVar

import torch
from vllm.model_executor.custom_op import CustomOp

Layer = TypeVar("Layer")


class OwnLayer(torch.nn.Module):
    """A layer of one of our own models. It calls the kernels itself."""

    def bind(self) -> None:
        """Derive the kernels' constants from the loaded weights."""
        raise NotImplementedError


def computes_like(module: object, *classes: type[Layer]) -> TypeGuard[Layer]:
    """Whether the module is one of these, or of a subclass that has not changed the computation."""
    method = "forward_native" if isinstance(module, CustomOp) else "forward"
    return any(
        isinstance(module, cls) and getattr(type(module), method) is getattr(cls, method)
        for cls in classes
    )


def replace_forward(module: torch.nn.Module, forward: Callable[..., object]) -> None:
    if isinstance(module, CustomOp):
        module._forward_method = forward  # A subclass's forward() still wraps it.
    else:
        module.forward = forward
