"""Element-wise kernels: activations, and the arithmetic that replay needs."""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import as_rows, torch_op

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "gelu_quick", "relu", "relu2")
# These give f(a) * b; the others f(a, b).
_UNARY = (*ACTIVATIONS, "cube", "rsqrt", "cos", "sin", "tanh", "sigmoid", "exp", "softplus")
FUNCTIONS = frozenset((*_UNARY, "copy", "add", "sub", "mul", "div", "at_least", "at_most"))


def op(name: str, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor | float = 1.0) -> Op:
    """The operands must have the shape of `out`; expand them to broadcast."""
    if isinstance(b, torch.Tensor):
        return Op(name, (as_rows(out), as_rows(a), as_rows(b)))
    return Op(name, (as_rows(out), as_rows(a)), floats=(b,))


@torch_op("activation")
def activation(x: torch.Tensor, kind: str) -> torch.Tensor:
    out = x.new_empty(x.shape)
    native.launch(op(_known(kind), out, x))
    return out


@torch_op("gated_activation")
def gated_activation(x: torch.Tensor, kind: str) -> torch.Tensor:
    """The activation of the first half of the last dimension, times the second half."""
    half = x.shape[-1] // 2
    out = x.new_empty((*x.shape[:-1], half))
    native.launch(op(_known(kind), out, x[..., :half], x[..., half:]))
    return out


def _known(kind: str) -> str:
    if kind not in ACTIVATIONS:
        raise ValueError(f"the activation {kind!r} is not one of {', '.join(ACTIVATIONS)}")
    return kind
