"""The sizes of the KV cache, from the layers' own specs and vLLM's grouping of them."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
from vllm.v1.core import kv_cache_planning
from vllm.v1.worker.cpu.attn_utils import get_kv_cache_layer_configs

from cpu_backend.errors import Refusal
from cpu_backend.plugin.layers.attention import PagedBackend
from cpu_backend.plugin.layers.mla import MLABackend


@dataclass(frozen=True)
class CacheSizes:
    """Of one rank, with a drafter's part."""

    request: int = 0
    least: int = 0
    """With which the engine can start."""
    most: int = 0
    """That running requests can hold."""
    target_share: float = 1.0


def of(config: VllmConfig, stages: list[Collection[str]], draft: VllmConfig | None) -> CacheSizes:
    """`stages` has the names of the layers of each pipeline stage. This changes `config`."""
    current_platform.update_block_size_for_backend(config)
    specs = get_kv_cache_layer_configs(config)
    if not specs:
        return CacheSizes()
    layouts = [layout.name for layout in PagedBackend.supported_kv_cache_layouts()]
    resolve_kv_cache_layout(config, [layouts], specs.values())
    by_stage = [{name: each for name, each in specs.items() if name in own} for own in stages]
    groups = kv_cache_planning.get_global_kv_cache_groups(config, by_stage)
    own = max(
        kv_cache_planning._pool_bytes_per_block(config, [g.for_layers(set(names)) for g in groups])
        for names in by_stage
    )
    context = config.compilation_config.static_forward_context
    attending = [g for g in groups if not isinstance(context[g.layer_names[0]], MambaBase)]
    block = own + _token_bytes(draft) * max((group.block_size for group in attending), default=0)

    def blocks() -> int:
        return sum(group.max_allocated_blocks_per_request(config) for group in groups)

    request, model = blocks(), config.model_config
    # In these two cases vLLM fits the length to the cache, and not the cache to the length.
    if model.original_max_model_len == -1 or config.cache_config.num_gpu_blocks_override:
        model.max_model_len = 1
    # vLLM keeps one block that no request gets.
    most = config.scheduler_config.max_num_seqs * request + 1
    return CacheSizes(request * block, (blocks() + 1) * block, most * block, own / block)


def draft_cache_shapes(draft: VllmConfig, block_size: int) -> dict[str, tuple[int, ...]]:
    """Of one block, for each layer of a drafter."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in draft.compilation_config.static_forward_context.items():
        if not hasattr(layer, "kv_cache"):
            continue
        backend = getattr(layer, "attn_backend", None)
        if backend is MLABackend:
            shapes[name] = (block_size, layer.head_size)
        elif backend is PagedBackend:
            shapes[name] = (layer.num_kv_heads, block_size, layer.head_size + layer.head_size_v)
        else:
            raise Refusal(
                f"{draft.model_config.model} cannot draft: that takes attention in every layer. "
                "Name another model in --speculative-config, or use the method ngram."
            )
    return shapes


def draft_state_bytes(config: VllmConfig) -> int:
    """Of the states that recurrent layers keep after each draft."""
    layers = config.compilation_config.static_forward_context.values()
    return config.num_speculative_tokens * sum(
        math.prod(shape) * dtype.itemsize
        for layer in layers
        if isinstance(layer, MambaBase)
        for shape, dtype in zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
    )


def _token_bytes(draft: VllmConfig | None) -> int:
    if draft is None:
        return 0
    values = sum(map(math.prod, draft_cache_shapes(draft, 1).values()))
    return values * draft.model_config.dtype.itemsize
