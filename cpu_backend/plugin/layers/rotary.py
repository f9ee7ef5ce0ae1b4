"""vLLM's rotary embedding on our kernel. Scaled variants differ only in their table."""

from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.model_executor.layers.rotary_embedding import (
    DeepseekScalingRotaryEmbedding,
    MRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.model_executor.layers.rotary_embedding.mrope import apply_interleaved_rope

from cpu_backend.kernels import rotary
from cpu_backend.plugin.layers.binding import computes_like, replace_forward

if TYPE_CHECKING:
    from vllm.model_executor.models.mistral import MistralAttention


def bind(module: torch.nn.Module, max_tokens: int) -> None:
    """Move a module to our kernel, if it is a rotary embedding that reads a table by position."""
    if computes_like(module, RotaryEmbedding, DeepseekScalingRotaryEmbedding):
        replace_forward(module, partial(_rotate, module))
    elif computes_like(module, MRotaryEmbedding) and module.mrope_section:
        rows = torch.arange(max_tokens)
        replace_forward(module, partial(_rotate_by_axes, module, _axis_masks(module), rows))
    elif getattr(module, "do_llama_4_scaling", False):
        _tabulate_query_scales(module)


def _tabulate_query_scales(layer: "MistralAttention") -> None:
    """A look-up can be replayed, and the logarithm that gives these cannot."""
    positions = torch.arange(len(layer.rotary_emb.cos_sin_cache))
    layer.query_scales = layer._get_llama_4_attn_scale(positions)
    layer._get_llama_4_attn_scale = partial(torch.index_select, layer.query_scales, 0)


def _rotate(
    module: RotaryEmbedding,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
    *,
    table: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    positions = positions.flatten()
    table = module.cos_sin_cache if table is None else table

    def rotate(x: torch.Tensor) -> torch.Tensor:
        heads = x.view(positions.shape[0], -1, module.head_size)
        if torch.compiler.is_compiling():
            return rotary.rotated(heads, positions, table, module.is_neox_style).view(x.shape)
        rotary.rotate_(heads, positions, table, module.is_neox_style)
        return x

    return rotate(query), None if key is None else rotate(key)


def _axis_masks(module: MRotaryEmbedding) -> torch.Tensor:
    """For each axis of a position (time, height, width), 1 in the columns that it turns."""
    sections = module.mrope_section
    axes = torch.arange(len(sections))
    if module.mrope_interleaved:
        owners = apply_interleaved_rope(axes[:, None].expand(-1, sum(sections)), sections)
    else:
        owners = axes.repeat_interleave(torch.tensor(sections))
    return (owners.repeat(2) == axes[:, None]).to(module.cos_sin_cache.dtype)


def _rotate_by_axes(
    module: MRotaryEmbedding,
    masks: torch.Tensor,
    rows: torch.Tensor,
    positions: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if positions.ndim == 1:
        return _rotate(module, positions, query, key)
    first, *others = (
        module.cos_sin_cache[p] * mask for p, mask in zip(positions, masks, strict=True)
    )
    return _rotate(module, rows[: positions.shape[1]], query, key, table=sum(others, first))
