"""Translate vLLM's configuration into the plain sizes that host/ reasons about."""

import math
from dataclasses import replace

import torch
from vllm.config import ModelConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from cpu_backend.host import settings as names
from cpu_backend.host import workload
from cpu_backend.host.kv_cache import Demand, Wish
from cpu_backend.host.settings import Settings
from cpu_backend.host.workload import Batch, CacheShape, ModelShape
from cpu_backend.kernels.attention import SCALE_BYTES
from cpu_backend.plugin import quantization
from cpu_backend.plugin.attention import BYTE_CACHES

# The state that a step reads, the one it writes, the null block, and room for vLLM's padding.
_STATE_BLOCKS = 4
_MLP_WIDTHS = ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim")


def model_shape(model: ModelConfig) -> ModelShape:
    text, hidden = model.hf_text_config, model.get_hidden_size()
    width = next(filter(None, (getattr(text, name, None) for name in _MLP_WIDTHS)), 4 * hidden)
    return ModelShape(
        layers=model.get_total_num_hidden_layers(),
        hidden=hidden,
        intermediate=max(width) if isinstance(width, list) else width,
        heads=model.model_arch_config.total_num_attention_heads,
        kv_heads=model.get_total_num_kv_heads(),
        head_size=getattr(text, "v_head_dim", 0) if model.use_mla else model.get_head_size(),
        vocabulary=model.get_vocab_size(),
        tied_head=bool(getattr(text, "tie_word_embeddings", False)),
        gated=hasattr(text, "rms_norm_eps"),  # gates and RMSNorm came into use together
        experts=model.get_num_experts() or 1,
        active_experts=model.get_num_experts_per_tok() or 1,
    )


def estimate_weights(config: VllmConfig, budget: int | None) -> int:
    """One rank's weights before loading. The checkpoint is asked only if the call may be close."""
    models = filter(None, (config.model_config, draft_model(config)))
    return sum(_weight_bytes(config, model, budget) for model in models)


def draft_model(config: VllmConfig) -> ModelConfig | None:
    speculation = config.speculative_config
    own = speculation is not None and speculation.method == "draft_model"
    return speculation.draft_model_config if own else None


def draft_block_bytes(config: VllmConfig) -> int:
    """What a draft model keeps for each block of the KV cache."""
    if (draft := draft_model(config)) is None:
        return 0
    width = 2 * draft.get_total_num_kv_heads() * draft.get_head_size() * _bits(draft) // 8
    return config.cache_config.block_size * draft.get_total_num_hidden_layers() * width


def target_share(config: VllmConfig) -> float:
    """Of the KV cache's memory. The rest is a draft model's."""
    cache = _cache_shape(config)
    # Where layers are of two kinds, a block spans only as many as the rarer kind has.
    layers = min(filter(None, (cache.full_layers, cache.window_layers)), default=0)
    own = cache.block_bytes * layers
    return own / (own + draft_block_bytes(config)) if own else 1.0


def _weight_bytes(config: VllmConfig, model: ModelConfig, budget: int | None) -> int:
    shape, parallel = model_shape(model), config.parallel_config
    layer_bits, head_bits = quantization.stored_bits(model.quantization) or (_bits(model),) * 2
    if scheme := quantization.published_scheme(model):
        layer_bits = scheme.bits + 0.5
    ranks = parallel.tensor_parallel_size * parallel.pipeline_parallel_size

    def size(layers: int) -> int:
        return int(layers * layer_bits + shape.embedding_parameters * head_bits) // (8 * ranks)

    guess = size(shape.layer_parameters(shape.experts))
    # With dummy weights, overridden dimensions or packed words, the checkpoint's shapes mislead.
    as_stored = config.load_config.load_format != "dummy" and not (model.hf_overrides or scheme)
    if budget is None or guess < budget // 4 or not as_stored:
        return guess
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    stored = sum(math.prod(info["shape"]) for info in tensors.values() if "shape" in info)
    return size(stored - shape.embedding_parameters) if stored else guess


def demand(config: VllmConfig, weights: int, loaded: bool = False) -> Demand:
    """Only a `loaded` model shows what its recurrent and cross-attention layers keep."""
    model, scheduler = config.model_config, config.scheduler_config
    shape, cache = model_shape(model), _cache_shape(config)
    if loaded:
        cache = replace(cache, request_bytes=_request_bytes(config, cache.block_bytes))
    cache = replace(cache, block_bytes=math.ceil(cache.block_bytes / target_share(config)))
    batch = Batch(scheduler.max_num_batched_tokens, scheduler.max_num_seqs, model.max_model_len)
    # In these two cases vLLM fits the length to the cache, and not the cache to the length.
    elastic = model.original_max_model_len == -1 or config.cache_config.num_gpu_blocks_override
    return workload.demand(shape, cache, batch, weights, elastic=bool(elastic))


def wish(config: VllmConfig, settings: Settings) -> Wish:
    """The variable wins over the flags, as it does in vLLM's own CPU build."""
    cache = config.cache_config
    if settings.kv_cache_bytes is not None:
        return Wish(settings.kv_cache_bytes, names.KV_CACHE_SPACE)
    if cache.kv_cache_memory_bytes:
        return Wish(cache.kv_cache_memory_bytes, "--kv-cache-memory-bytes")
    return Wish(utilization=cache.gpu_memory_utilization)


def _bits(model: ModelConfig) -> int:
    return torch.finfo(model.dtype).bits


def _request_bytes(config: VllmConfig, block_bytes: int) -> int:
    total = 0
    for layer in config.compilation_config.static_forward_context.values():
        if hasattr(layer, "get_state_shape"):
            states = zip(layer.get_state_shape(), layer.get_state_dtype(), strict=True)
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in states)
            total += _STATE_BLOCKS * max(size, block_bytes)
        elif getattr(layer, "attn_type", None) == "encoder_decoder":
            tokens = config.scheduler_config.max_num_encoder_input_tokens
            total += (tokens // config.cache_config.block_size + 2) * block_bytes
    return total


def _cache_shape(config: VllmConfig) -> CacheShape:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    layers = -(-model.get_total_num_hidden_layers() // parallel.pipeline_parallel_size)
    heads = model.get_num_kv_heads(parallel)
    if model.is_hybrid or model.is_attention_free:
        layers = model.get_num_layers_by_block_type(parallel)
    token_bytes = (1 if model.use_mla else 2) * heads * model.get_head_size() * _bits(model) // 8
    if cache.cache_dtype in BYTE_CACHES and not cache.kv_cache_dtype_skip_layers:
        token_bytes = heads * (2 * model.get_head_size() + SCALE_BYTES)
    window = model.get_sliding_window() or 0
    kinds = getattr(model.hf_text_config, "layer_types", None) or ["sliding_attention"]
    windowed = layers * kinds.count("sliding_attention") // len(kinds) if window else 0
    if windowed < layers and config.scheduler_config.disable_hybrid_kv_cache_manager:
        windowed = 0
    block_bytes = cache.block_size * token_bytes
    return CacheShape(block_bytes, cache.block_size, layers - windowed, windowed, window)
