"""Which drafter a configuration has, and the configuration of one with layers of its own."""

import copy
from typing import Literal

from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from cpu_backend.plugin.config import plugin_config

Kind = Literal["ngram", "copy", "draft_model", "mtp", "eagle3"]

COPY_METHOD, COPY_BITS = "cpu_backend_copy", 4
DEFAULT_MATCH_LENGTHS = (2, 24)
OWN_TEXT = "each request's own text"
_NAMES: dict[Kind, str] = {
    "copy": f"a {COPY_BITS}-bit copy of the model",
    "draft_model": "a draft model",
    "mtp": "the checkpoint's MTP head",
    "eagle3": "an EAGLE-3 head",
}


class CopySpeculatorConfig(NgramSpeculatorConfig):
    """Makes the scheduler reserve the cache slots that the copy writes to."""

    @property
    def num_lookahead_tokens(self) -> int:
        return self.num_speculative_tokens


def register() -> None:
    register_speculative_method(COPY_METHOD, CopySpeculatorConfig)


def kind(config: VllmConfig) -> Kind | None:
    speculation = config.speculative_config
    if speculation is None:
        return None
    if speculation.custom_method == COPY_METHOD:
        return "copy"
    return "ngram" if speculation.method == "ngram_gpu" else speculation.method


def has_layers(config: VllmConfig) -> bool:
    return kind(config) in ("draft_model", "mtp", "eagle3")


def is_default(config: VllmConfig) -> bool:
    """Whether we have chosen the drafter, so that it steps aside where the user's is refused."""
    return plugin_config.read(config).default_drafter


def match_lengths(config: VllmConfig) -> tuple[int, int] | None:
    """The shortest and longest match to look for in a request's text, if that drafts."""
    if is_default(config):
        return DEFAULT_MATCH_LENGTHS
    speculation = config.speculative_config
    lengths = (speculation.prompt_lookup_min, speculation.prompt_lookup_max)
    return lengths if kind(config) == "ngram" else None


def describe(config: VllmConfig) -> str:
    if (chosen := kind(config)) is None:
        return "none"
    names = [OWN_TEXT if match_lengths(config) else None, _NAMES.get(chosen)]
    return ", and ".join(filter(None, names))


def draft_config(target: VllmConfig) -> VllmConfig:
    """A copy of the target's config with the drafter in it. A new one would be replanned."""
    config, speculation = copy.copy(target), target.speculative_config
    config.model_config, config.lora_config = speculation.draft_model_config, None
    if kind(target) == "draft_model":  # A head reads its settings from there.
        config.speculative_config = None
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


def for_constructor(config: VllmConfig) -> VllmConfig:
    """vLLM's heads expect the target in `model_config`, and look their own up elsewhere."""
    if kind(config) in ("mtp", "eagle3"):
        config = copy.copy(config)
        config.model_config = config.speculative_config.target_model_config
    return config
