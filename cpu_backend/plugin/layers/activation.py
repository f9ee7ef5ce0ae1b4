"""Plain and gated activations of vLLM, torch and Transformers on our kernels."""

from functools import cache

import torch
from transformers import activations as transformers_layers
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import activation as vllm_layers

from cpu_backend.kernels import pointwise
from cpu_backend.plugin.layers.binding import computes_like, replace_forward

_PLAIN: dict[str, tuple[type, ...]] = {
    "silu": (torch.nn.SiLU, transformers_layers.SiLUActivation),
    "gelu": (vllm_layers.GELU, transformers_layers.GELUActivation),
    "gelu_tanh": (
        vllm_layers.GELUTanh,
        vllm_layers.NewGELU,
        vllm_layers.FastGELU,
        transformers_layers.GELUTanh,
        transformers_layers.NewGELUActivation,
        transformers_layers.FastGELUActivation,
    ),
    "gelu_quick": (vllm_layers.QuickGELU, transformers_layers.QuickGELUActivation),
    "relu": (torch.nn.ReLU,),
    "relu2": (vllm_layers.ReLUSquaredActivation, transformers_layers.ReLUSquaredActivation),
}
_GELU_KINDS = {"none": "gelu", "tanh": "gelu_tanh"}


@cache
def register() -> None:
    """Replace the activations whose constructors look up a kernel that this wheel lacks."""

    def construct(self: CustomOp, approximate: str = "none", **kernel_choices: bool) -> None:
        CustomOp.__init__(self)
        self.approximate = approximate

    gates = ("SiluAndMul", "GeluAndMul")  # These do so only on POWER.
    for name in ("NewGELU", "FastGELU", "QuickGELU", *gates):
        replacement = type(name, (getattr(vllm_layers, name),), {"__init__": construct})
        CustomOp.register_oot(replacement, name=name)


def adapt(module: torch.nn.Module, dtype: torch.dtype) -> None:
    """vLLM keeps xIELU's learned slopes in bfloat16, even in a float32 model."""
    if isinstance(module, vllm_layers.XIELU) and dtype == torch.float32:
        module.float()


def bind(module: torch.nn.Module) -> None:
    """Move a module to our kernel, if it is an activation that we have."""
    if gate := _gated_kind(module):
        replace_forward(module, lambda x: pointwise.gated_activation(x, gate))
    elif kind := _plain_kind(module):
        replace_forward(module, lambda x: pointwise.activation(x, kind))


def _gated_kind(module: torch.nn.Module) -> str | None:
    if computes_like(module, vllm_layers.GeluAndMul):
        return _GELU_KINDS[module.approximate]
    return "silu" if computes_like(module, vllm_layers.SiluAndMul) else None


def _plain_kind(module: torch.nn.Module) -> str | None:
    if getattr(module, "inplace", False):  # Its caller may ignore the result.
        return None
    if computes_like(module, torch.nn.GELU):
        return _GELU_KINDS[module.approximate]
    return next((kind for kind, types in _PLAIN.items() if computes_like(module, *types)), None)
