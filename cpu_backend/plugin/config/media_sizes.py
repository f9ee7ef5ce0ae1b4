"""The memory that images and sound take: an encoder's peak, and the caches before and after it."""

from contextlib import suppress

import torch
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from cpu_backend.plugin.config.meta_device import MetaTensors
from cpu_backend.plugin.layers import encoder_attention
from cpu_backend.plugin.layers.linear import UnpackedLinearMethod

_GIB = 2**30
_VLLM_PROCESSOR_CACHE_GIB = 4
_PROCESSOR_CACHE_SHARE = 1 / 16
# Beside its tensors, an encoder holds the kernels' scratch memory, and what malloc has kept.
_ENCODER_SLACK = 2


def limit_processor_cache(config: VllmConfig, memory: int) -> None:
    """vLLM's default would take too much of a small machine."""
    media = config.model_config.multimodal_config
    if media is not None and media.mm_processor_cache_gb == _VLLM_PROCESSOR_CACHE_GIB:
        share = round(memory * _PROCESSOR_CACHE_SHARE / _GIB, 2)
        media.mm_processor_cache_gb = min(share, _VLLM_PROCESSOR_CACHE_GIB)


def of(model: torch.nn.Module, config: VllmConfig) -> int:
    settings, parallel = config.model_config, config.parallel_config
    if not settings.supports_multimodal_inputs:
        return 0
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    # Where several API servers run, each has a cache. One server leaves its items to the engine.
    processed = (
        settings.multimodal_config.mm_processor_cache_gb * _GIB * parallel._api_process_count
    )
    encoded = (
        budget.encoder_cache_size * settings.get_inputs_embeds_size() * settings.dtype.itemsize
    )
    peak = 0 if settings.multimodal_config.skip_mm_profiling else _peak(model, config, budget)
    return round(processed / parallel.world_size) + encoded + _ENCODER_SLACK * peak


@torch.inference_mode()
def _peak(model: SupportsMultiModal, config: VllmConfig, budget: MultiModalBudget) -> int:
    """Of the largest item. Only an encoder that feeds cross-attention takes several at once."""
    for module in model.modules():
        encoder_attention.bind(module)
        if isinstance(module, LinearBase):
            module.quant_method = UnpackedLinearMethod()
    count = None if config.model_config.is_encoder_decoder else 1
    items = budget.get_dummy_encoder_profile_inputs(max_items_per_batch=count)
    peak = 0
    for _, _, inputs in group_and_batch_mm_kwargs(items, device=torch.device("cpu")):
        # An encoder may stop where it needs values. Its first layers show the peak as well as any.
        with MetaTensors() as mode, set_forward_context(None, config), suppress(RuntimeError):
            model.embed_multimodal(**inputs)
        given = sum(each.nbytes for each in inputs.values() if isinstance(each, torch.Tensor))
        peak = max(peak, given + mode.peak_bytes)
    return peak
