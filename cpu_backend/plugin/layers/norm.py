"""RMSNorm and LayerNorm on our kernels."""

from functools import partial

import torch
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, LayerNorm, RMSNorm

from cpu_backend.kernels import norm
from cpu_backend.plugin.layers.binding import computes_like, replace_forward


def bind(module: torch.nn.Module) -> None:
    """Move a loaded module to our kernel, if it is a norm that we have."""
    if computes_like(module, RMSNorm) and module.variance_size_override is None:
        weight = module.weight.detach() if module.has_weight else None
        replace_forward(module, partial(_rms_norm, weight, module.variance_epsilon))
    elif computes_like(module, GemmaRMSNorm):
        weight = module.weight.detach().float() + 1
        replace_forward(module, partial(_rms_norm, weight, module.variance_epsilon))
    elif computes_like(module, LayerNorm, torch.nn.LayerNorm) and len(module.normalized_shape) == 1:
        weight, bias = (None if p is None else p.detach() for p in (module.weight, module.bias))
        replace_forward(module, lambda x: norm.layer_norm(x, weight, bias, module.eps))


def _rms_norm(
    weight: torch.Tensor | None, eps: float, x: torch.Tensor, residual: torch.Tensor | None = None
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    if residual is None:
        return norm.rms_norm(x, weight, eps)
    return norm.add_rms_norm(x, residual, weight, eps)
