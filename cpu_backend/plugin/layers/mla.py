"""Multi-head latent attention (MLA), on the paged attention kernel.

The cache holds only each token's latent vector and rotary key. Queries are projected into the
latent space and results out of it, so keys and values are never expanded.
"""

from functools import partial

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.mla_attention import MLAAttention

from cpu_backend.kernels import attention, linear
from cpu_backend.plugin.layers.attention import PagedBackend, PagedMetadata, code_of
from cpu_backend.plugin.layers.binding import computes_like


class _Unused:
    """vLLM's layer builds these two parts, and our forward pass calls neither."""

    is_sparse = False
    supports_quant_query_input = False
    dcp_world_size = 1

    def __init__(self, **_: object) -> None:
        pass

    def process_weights_after_loading(self, dtype: torch.dtype) -> None:
        pass


class NoPrefill(_Unused):
    @staticmethod
    def get_name() -> str:
        return "CPU_LATENT"


class MLABackend(PagedBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return _Unused

    @classmethod
    def is_mla(cls) -> bool:
        return True


def bind(module: torch.nn.Module) -> None:
    if not computes_like(module, MLAAttention):
        return
    heads, sizes = module.num_heads, (module.qk_nope_head_dim, module.v_head_dim)
    keys, values = module.kv_b_proj.weight.detach().unflatten(0, (heads, -1)).split(sizes, dim=1)
    into, out_of = linear.pack(keys.mT.contiguous()), linear.pack(values.contiguous())
    module.forward = partial(_attend, module, into, out_of, torch.arange(heads))


def _attend(
    module: MLAAttention,
    into: linear.PackedWeight,
    out_of: linear.PackedWeight,
    heads: torch.Tensor,
    query: torch.Tensor,
    latent: torch.Tensor,
    rotary_key: torch.Tensor,
    output_shape: torch.Size,
    **_: object,
) -> torch.Tensor:
    layers = get_forward_context().attn_metadata
    if layers is None:
        return query.new_zeros(output_shape)
    step: PagedMetadata = layers[module.layer_name]
    cache, tokens = module.kv_cache[:, None], query.shape[0]
    code = code_of(module.kv_cache_dtype)
    if module.writes_kv_cache:
        key = torch.cat((latent[:, None], rotary_key.view(tokens, 1, -1)), dim=-1)
        attention.write_kv(key, None, cache, step.slot_mapping[:tokens], code)
    heads, unrotated = heads.expand(tokens, -1), module.qk_nope_head_dim
    absorbed = linear.grouped_linear(query[..., :unrotated], heads, into)
    _add_lora(module, absorbed, query[..., :unrotated], is_query=True)
    mixed = torch.empty_like(absorbed)
    attention.paged_attention(
        mixed,
        torch.cat((absorbed, query[..., unrotated:]), dim=-1),
        cache,
        *step.paging,
        float(module.scale),
        window=module.sliding_window or 0,
        code=code,
    )
    result = linear.grouped_linear(mixed, heads, out_of)
    _add_lora(module, result, mixed, is_query=False)
    return result.view(output_shape)


def _add_lora(module: MLAAttention, out: torch.Tensor, x: torch.Tensor, is_query: bool) -> None:
    """An adapter of the projection that has been absorbed."""
    if add := getattr(module.kv_b_proj, "apply_mla_absorbed_kv_b_lora", None):
        add(x.transpose(0, 1), out, qk_nope_head_dim=module.qk_nope_head_dim, is_query=is_query)
