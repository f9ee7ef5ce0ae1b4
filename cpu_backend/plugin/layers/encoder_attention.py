"""The attention of image and sound encoders on our kernel."""

from collections.abc import Callable
from functools import partial

import torch
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

from cpu_backend.kernels import attention
from cpu_backend.plugin.layers.binding import computes_like, replace_forward


def bind(module: torch.nn.Module) -> None:
    if computes_like(module, MMEncoderAttention):
        replace_forward(module, partial(_attend, module, module.forward_native))


def _attend(
    module: MMEncoderAttention,
    otherwise: Callable[..., torch.Tensor],
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    cu_seqlens: torch.Tensor | None = None,
    *_: object,
    **__: object,
) -> torch.Tensor:
    """The inputs are [items, tokens, ...], and `cu_seqlens` cuts each item into sequences."""
    items, tokens = query.shape[:2]
    if key.shape[1] != tokens or module.head_size > attention.MAX_HEAD_SIZE:
        return otherwise(query, key, value, cu_seqlens)
    edges = torch.tensor([0, tokens]) if cu_seqlens is None else cu_seqlens
    starts = torch.arange(items)[:, None] * tokens + edges
    q, k, v = (x.reshape(items * tokens, -1, module.head_size) for x in (query, key, value))
    out = query.new_empty(q.shape)
    attention.encoder_attention(out, q, k, v, starts.flatten().int(), float(module.scale))
    return out.view(query.shape)
