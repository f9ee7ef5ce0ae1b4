"""What a model will need, asked of the model itself before any weight is read."""

import math
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Self

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.model_executor.models.interfaces import supports_eagle3
from vllm.utils.torch_utils import set_default_torch_dtype

from cpu_backend.errors import Refusal, Unbuildable
from cpu_backend.host import cost_model
from cpu_backend.host.kv_cache import Demand
from cpu_backend.plugin import layers
from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.config import cache_sizes, draft, media_sizes, meta_device, plugin_config
from cpu_backend.plugin.config.rope_context import require_positions
from cpu_backend.plugin.config.weight_sizes import (
    WeightSizes,
    adapter_bytes,
    copy_bytes,
    weight_sizes,
)
from cpu_backend.plugin.loader.draft_head import without_shared_tables

# A model that reads less for a token agrees too seldom with its 4-bit copy.
LEAST_COPIED_BYTES = 512 * 2**20


@dataclass(frozen=True)
class MemoryPlan:
    """For one rank. In a pipeline, each figure is that of the stage that needs the most."""

    demand: Demand
    allocated: int
    """The part of the working and the adapters' memory that is taken as the model loads."""
    request_bytes: int
    """The KV cache that a request of full length holds."""
    target_share: float
    """Of the KV cache's memory. The rest is a drafter's."""
    streamed_bytes: int
    """What all ranks together read for one token."""
    step_tokens: int
    drafter_share: float
    """What a drafter reads for one token, relative to the model. 0 if none has weights."""

    def write(self, config: VllmConfig) -> None:
        plugin_config.write(config, memory_plan=asdict(self))

    @classmethod
    def read(cls, config: VllmConfig) -> Self:
        fields = plugin_config.read(config).memory_plan
        assert fields is not None, "a plan is made when the configuration is checked"
        return replace(cls(**fields), demand=Demand(**fields["demand"]))


def make(config: VllmConfig, threads: int, core_flops: float) -> MemoryPlan:
    """Refuses a model that cannot be built. `threads` are those of one pipeline stage."""
    with layers.refusing_failures(config.model_config):
        get_model_architecture(config.model_config)  # Imported here, it serves a forked engine too.
    return meta_device.in_child_process(lambda: _survey(config, threads, core_flops))


def limit_step(config: VllmConfig, tokens: int) -> None:
    """Lower max_num_batched_tokens, and what vLLM has derived from it."""
    scheduler = config.scheduler_config
    if scheduler.encoder_cache_size == scheduler.max_num_batched_tokens:
        scheduler.encoder_cache_size = tokens
    for name in (
        "max_num_batched_tokens",
        "max_num_scheduled_tokens",
        "max_num_encoder_input_tokens",
        "max_num_seqs",
        "max_num_active_seqs",
    ):
        if (getattr(scheduler, name) or 0) > tokens:
            setattr(scheduler, name, tokens)


@cuda_stubs()
def _survey(config: VllmConfig, threads: int, core_flops: float) -> MemoryPlan:
    plugin_config.write(config, memory_plan={})  # The configs of a model's parts are not planned.
    context, stages, cached_layers = config.compilation_config.static_forward_context, [], []
    with layers.refusing_failures(config.model_config):
        for stage in range(config.parallel_config.pipeline_parallel_size):
            meta_device.pose_as_rank(config.parallel_config, stage)
            earlier = set(context)
            stages.append(_build(config))
            cached_layers.append(context.keys() - earlier)
        sizes = [weight_sizes(model, config) for model in stages]
        limit_step(config, _step_tokens(config, sizes, threads, core_flops))
        own = draft.draft_config(config) if draft.has_layers(config) else None
        extra = _drafter_sizes(config, own, stages[0], sizes[0])
        with set_current_vllm_config(config):
            cache = cache_sizes.of(config, cached_layers, own)
            media = media_sizes.of(stages[0], config)
            slots = max(adapter_bytes(model, config) for model in stages)
    lora, tables = config.lora_config, max(each.tables for each in sizes)
    step = max(_step_bytes(config, each) for each in sizes)
    drafter = extra.held + extra.tables + _step_bytes(own, extra)
    demand = Demand(
        weights=max(each.held for each in sizes),
        working=cost_model.FIXED_BYTES + tables + max(step, *(each.loading for each in sizes)),
        one_request=cache.least,
        all_requests=cache.most,
        # The adapters that are loaded are kept beside their copies in the slots.
        adapters=slots + math.ceil(slots * lora.max_cpu_loras / lora.max_loras) if lora else 0,
        media=media,
        drafter=drafter + cache_sizes.draft_state_bytes(config),
    )
    return MemoryPlan(
        demand,
        allocated=tables + slots,
        request_bytes=cache.request,
        target_share=cache.target_share,
        streamed_bytes=sum(each.streamed for each in sizes)
        * config.parallel_config.tensor_parallel_size,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
        drafter_share=extra.streamed / max(sizes[0].streamed, 1),
    )


def _build(config: VllmConfig) -> torch.nn.Module:
    settings = config.model_config
    with set_default_torch_dtype(settings.dtype), meta_device.MetaTensors():
        create = partial(initialize_model, draft.for_constructor(config), model_config=settings)
        model = layers.build(create, settings)
    for module in model.modules():
        require_positions(module, settings.max_model_len)
    if hasattr(model, "get_model_state_cls"):
        raise Refusal(
            f"{settings.architecture} prepares its steps with code of its own, which vLLM has only "
            "for GPUs. Choose another model."
        )
    if "nvidia" in type(model).__module__.split("."):
        raise Unbuildable(
            f"{settings.architecture} cannot run on cpu-backend. vLLM defines its layers only with "
            "kernels for GPUs. Choose another model."
        )
    return model.eval()


def _drafter_sizes(
    config: VllmConfig, own: VllmConfig | None, target: torch.nn.Module, sizes: WeightSizes
) -> WeightSizes:
    if own is None:
        if draft.kind(config) != "copy" or sizes.streamed < LEAST_COPIED_BYTES:
            return WeightSizes()
        held = copy_bytes(target, draft.COPY_BITS)
        return WeightSizes(held=held, streamed=sizes.streamed * held // sizes.held)
    model = _build(own)
    if draft.kind(config) == "eagle3" and not supports_eagle3(target):
        raise Refusal(
            f"{config.model_config.architecture} does not give the hidden states that an EAGLE-3 "
            "head reads. Choose another method in --speculative-config."
        )
    if draft.kind(config) != "draft_model":
        with set_current_vllm_config(own), set_default_torch_dtype(own.model_config.dtype):
            without_shared_tables(model, target, own)
    extra = weight_sizes(model, own)
    if draft.kind(config) == "mtp":
        extra.streamed += sizes.head
    return extra


def _step_tokens(
    config: VllmConfig, stages: list[WeightSizes], threads: int, core_flops: float
) -> int:
    """vLLM's default step is sized for a GPU. Ours takes a few seconds."""
    scheduler, parallel = config.scheduler_config, config.parallel_config
    noted = plugin_config.read(config)
    whole_items = config.model_config.is_mm_prefix_lm or scheduler.disable_chunked_mm_input
    if noted.least_step is None or whole_items:
        return scheduler.max_num_batched_tokens
    if not scheduler.enable_chunked_prefill:
        tokens = max(config.model_config.max_model_len, threads * cost_model.WHOLE_TEXT_TOKENS)
        return min(max(tokens, noted.least_step), scheduler.max_num_batched_tokens)
    multiply_adds = sum(each.multiply_adds for each in stages) * parallel.tensor_parallel_size
    # With overlap, a shorter step would never be split.
    threshold = parallel.dbo_prefill_token_threshold if noted.overlap else 0
    tokens = max(
        cost_model.step_tokens(multiply_adds, threads * core_flops), noted.least_step, threshold
    )
    return min(tokens, scheduler.max_num_batched_tokens)


def _step_bytes(config: VllmConfig | None, sizes: WeightSizes) -> int:
    if config is None:
        return 0
    model, scheduler = config.model_config, config.scheduler_config
    batch = cost_model.Batch(
        scheduler.max_num_batched_tokens, scheduler.max_num_seqs, model.max_model_len
    )
    vocabulary = model.get_vocab_size() if model.runner_type == "generate" else 0
    return cost_model.step_bytes(batch, model.get_hidden_size(), sizes.widest, vocabulary)
