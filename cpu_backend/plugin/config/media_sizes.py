"""The memory that images and sound take: an encoder's peak, and the caches before and after it."""

from contextlib import suppress
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves
from vllm.config import VllmConfig
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import BatchedTensorInputs
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from cpu_backend.plugin.config.meta_device import MetaTensors
from cpu_backend.plugin.layers import encoder_attention
from cpu_backend.plugin.layers.linear import UnpackedLinearMethod

_GIB = 2**30
_VLLM_PROCESSOR_CACHE_GIB = 4
_PROCESSOR_CACHE_SHARE = 1 / 16
# Beside a peak's own tensors, there is the kernels' scratch memory, and what malloc has kept.
_SLACK = 2
_DECODERS_BYTES = 96 * 2**20
"""The libraries and threads that decode files, and the requests' bodies."""
_MOST_HELD_BYTES = 512 * 2**20
"""Few requests bring the largest item, and all of them together would rule out most models."""
_CPU = torch.device("cpu")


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
    # Where several API servers run, each has a cache. One server leaves its items to the engine.
    in_server = settings.multimodal_config.mm_processor_cache_gb * _GIB + _DECODERS_BYTES
    before = _peak_memory()  # A forked process starts with its present size as its peak.
    budget = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False)
    in_rank = (
        budget.encoder_cache_size * settings.get_inputs_embeds_size() * settings.dtype.itemsize
    )
    if not settings.multimodal_config.skip_mm_profiling:
        # Only an encoder that feeds cross-attention takes several items at once.
        count = None if settings.is_encoder_decoder else 1
        items = budget.get_dummy_encoder_profile_inputs(max_items_per_batch=count)
        in_server += _SLACK * (_peak_memory() - before)
        batches = [each[1:] for each in group_and_batch_mm_kwargs(items, device=_CPU)]
        item_bytes = max((_bytes(inputs) // number for number, inputs in batches), default=0)
        # The server and the engine each hold the item of a request until it ends.
        held = 2 * config.scheduler_config.max_num_seqs * item_bytes
        in_rank += min(held, _MOST_HELD_BYTES)
        in_rank += _SLACK * max(
            (_encoder_peak(model, config, each) for _, each in batches), default=0
        )
    return round(in_server * parallel._api_process_count / parallel.world_size) + in_rank


def _peak_memory() -> int:
    """Processors compute in PIL and NumPy too, so only the system can tell what they take."""
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def _bytes(inputs: BatchedTensorInputs) -> int:
    return sum(each.nbytes for each in tree_leaves(inputs) if isinstance(each, torch.Tensor))


@torch.inference_mode()
def _encoder_peak(
    model: SupportsMultiModal, config: VllmConfig, inputs: BatchedTensorInputs
) -> int:
    for module in model.modules():
        encoder_attention.bind(module)
        if isinstance(module, LinearBase):
            module.quant_method = UnpackedLinearMethod()
    # An encoder may stop where it needs values. Its first layers show the peak as well as any.
    with MetaTensors() as mode, set_forward_context(None, config), suppress(RuntimeError):
        model.embed_multimodal(**inputs)
    return _bytes(inputs) + mode.peak_bytes
