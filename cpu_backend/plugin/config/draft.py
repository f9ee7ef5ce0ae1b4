"""The configuration of a draft model."""

import copy

from vllm.config import VllmConfig


def has_draft_model(config: VllmConfig) -> bool:
    speculation = config.speculative_config
    return speculation is not None and speculation.method == "draft_model"


def draft_config(target: VllmConfig) -> VllmConfig:
    """A copy of the target's config with the draft model in it. A new one would be replanned."""
    config, speculation = copy.copy(target), target.speculative_config
    config.model_config, config.speculative_config = speculation.draft_model_config, None
    config.load_config = speculation.draft_load_config or target.load_config
    config.quant_config = VllmConfig.get_quantization_config(
        config.model_config, config.load_config
    )
    config.cache_config = copy.copy(target.cache_config)
    config.cache_config.cache_dtype = "auto"
    config.cache_config.sliding_window = config.model_config.get_sliding_window()
    config.compilation_config = copy.copy(target.compilation_config)
    config.compilation_config.static_forward_context = {}
    config.compilation_config.static_all_moe_layers = []
    return config
