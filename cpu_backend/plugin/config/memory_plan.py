"""What a model will need, asked of the model itself before any weight is read."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Self

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.model_loader.utils import get_model_architecture, initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

from cpu_backend.errors import Refusal, Unbuildable
from cpu_backend.host import cost_model
from cpu_backend.host.kv_cache import Demand
from cpu_backend.plugin import layers
from cpu_backend.plugin.compat.cuda_stubs import cuda_stubs
from cpu_backend.plugin.config import cache_sizes, media_sizes, meta_device, plugin_config
from cpu_backend.plugin.config.draft import draft_config, has_draft_model
from cpu_backend.plugin.config.rope_context import require_positions
from cpu_backend.plugin.config.weight_sizes import WeightSizes, adapter_bytes, weight_sizes


@dataclass(frozen=True)
class MemoryPlan:
    """For one rank. In a pipeline, each figure is that of the stage that needs the most."""

    demand: Demand
    allocated: int
    """The part of the working and the adapters' memory that is taken as the model loads."""
    request_bytes: int
    """The KV cache that a request of full length holds."""
    target_share: float
    """Of the KV cache's memory. The rest is a draft model's."""
    streamed_bytes: int
    """What all ranks together read for one token."""
    step_tokens: int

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
        draft = draft_config(config) if has_draft_model(config) else None
        extra = weight_sizes(_build(draft), draft) if draft else WeightSizes()
        with set_current_vllm_config(config):
            cache = cache_sizes.of(config, cached_layers, draft)
            media = media_sizes.of(stages[0], config)
            slots = max(adapter_bytes(model, config) for model in stages)
    lora, tables = config.lora_config, max(each.tables for each in sizes) + extra.tables
    step = max(_step_bytes(config, each) for each in sizes) + _step_bytes(draft, extra)
    demand = Demand(
        weights=max(each.held for each in sizes) + extra.held,
        working=cost_model.FIXED_BYTES + tables + max(step, *(each.loading for each in sizes)),
        one_request=cache.least,
        all_requests=cache.most,
        # The adapters that are loaded are kept beside their copies in the slots.
        adapters=slots + math.ceil(slots * lora.max_cpu_loras / lora.max_loras) if lora else 0,
        media=media,
    )
    return MemoryPlan(
        demand,
        allocated=tables + slots,
        request_bytes=cache.request,
        target_share=cache.target_share,
        streamed_bytes=sum(each.streamed for each in sizes)
        * config.parallel_config.tensor_parallel_size,
        step_tokens=config.scheduler_config.max_num_batched_tokens,
    )


def _build(config: VllmConfig) -> torch.nn.Module:
    settings = config.model_config
    with set_default_torch_dtype(settings.dtype), meta_device.MetaTensors():
        model = layers.build(lambda: initialize_model(config), settings)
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
