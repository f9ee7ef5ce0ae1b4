"""Multi-head latent attention (MLA), on the paged attention kernel.

The cache holds only each token's latent vector and rotary key. Queries are projected into the
latent space and results out of it, so keys and values are never expanded.
"""

from functools import partial
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from cpu_backend.kernels import attention, linear
from cpu_backend.plugin.attention import PagedBackend, PagedMetadata
from cpu_backend.plugin.layers.binding import computes_like


class _Unused:
    """vLLM's layer builds these two parts, and our forward pass calls neither."""

    is_sparse = False
    supports_quant_query_input = False
    dcp_world_size = 1

    def __init__(self, **_: Any) -> None:
        pass

    def process_weights_after_loading(self, dtype: torch.dtype) -> None:
        pass


class NoPrefill(_Unused):
    @staticmethod
    def get_name() -> str:
        return "CPU_LATENT"


class LatentBackend(PagedBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return _Unused

    @classmethod
    def is_mla(cls) -> bool:
        return True


def bind(module: Any) -> None:
    if not computes_like(module, MLAAttention):
        return
    heads, sizes = module.num_heads, (module.qk_nope_head_dim, module.v_head_dim)
    keys, values = module.kv_b_proj.weight.detach().unflatten(0, (heads, -1)).split(sizes, dim=1)
    into, out_of = linear.pack(keys.mT.contiguous()), linear.pack(values.contiguous())
    module.forward = partial(_attend, module, into, out_of, torch.arange(heads))


def _attend(
    module: Any,
    into: linear.PackedWeight,
    out_of: linear.PackedWeight,
    heads: torch.Tensor,
    query: torch.Tensor,
    latent: torch.Tensor,
    rotary_key: torch.Tensor,
    output_shape: torch.Size,
    **_: Any,
) -> torch.Tensor:
    layers = get_forward_context().attn_metadata
    if layers is None:
        return query.new_zeros(output_shape)
    step: PagedMetadata = layers[module.layer_name]
    cache, tokens = module.kv_cache[:, None], query.shape[0]
    if module.writes_kv_cache:
        key = torch.cat((latent[:, None], rotary_key.view(tokens, 1, -1)), dim=-1)
        attention.write_kv(key, None, cache, step.slot_mapping[:tokens])
    heads, plain = heads.expand(tokens, -1), module.qk_nope_head_dim
    absorbed = linear.grouped_linear(query[..., :plain], heads, into)
    mixed = torch.empty_like(absorbed)
    attention.paged_attention(
        mixed,
        torch.cat((absorbed, query[..., plain:]), dim=-1),
        cache,
        *step.paging,
        float(module.scale),
        window=module.sliding_window or 0,
    )
    return linear.grouped_linear(mixed, heads, out_of).view(output_shape)
