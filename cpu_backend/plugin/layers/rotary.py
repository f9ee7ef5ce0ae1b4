"""vLLM's rotary embedding on our kernel. Scaled variants differ only in their table."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

from cpu_backend.kernels import rotary
from cpu_backend.plugin.layers.binding import computes_like, replace_forward


def bind(module: Any) -> None:
    """Move a module to our kernel, if it is a rotary embedding that reads a table by position."""
    if computes_like(module, RotaryEmbedding):
        replace_forward(module, partial(_rotate, module))


def _rotate(
    module: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    positions = positions.flatten()
    for x in (query,) if key is None else (query, key):
        heads = x.view(positions.shape[0], -1, module.head_size)
        rotary.rotate_(heads, positions, module.cos_sin_cache, module.is_neox_style)
    return query, key
