"""Chooses a drafter from what is there, for a user who has named none."""

import logging

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.logger import init_logger
from vllm.transformers_utils.config import get_safetensors_params_metadata

from cpu_backend.host import settings
from cpu_backend.plugin.config import draft, plugin_config, unsupported
from cpu_backend.plugin.loader import needless
from cpu_backend.plugin.quantization import methods

logger = init_logger(f"vllm.{__name__}")

_MOST_DRAFTS = 10
_ORDINARY_FORMATS = ("auto", "hf", "safetensors")


def choose(config: VllmConfig) -> None:
    """The memory plan may yet drop what this chooses, for the request's own text alone."""
    model, is_wanted = config.model_config, settings.drafts_by_default()
    if model is None or config.speculative_config or model.runner_type != "generate":
        return
    if not is_wanted or plugin_config.read(config).memory_plan is not None:
        return
    obstacles = unsupported.drafting_obstacles(config)
    if model.enforce_eager:  # PyTorch's ops may give other bits for another number of tokens.
        obstacles.append("--enforce-eager")
    if obstacles:
        logger.info("Nothing is drafted, because of %s", " and ".join(obstacles))
        return
    plugin_config.write(config, default_drafter=True)
    use_text_alone(config)
    scheme = methods.checkpoint_scheme(model)
    if config.parallel_config.use_ray:  # The memory of its nodes is not known yet.
        return
    if _has_mtp_head(config):
        try:
            config.speculative_config = _speculation(config, method="mtp")
            return
        except (NotImplementedError, ValueError) as error:
            logger.info("The checkpoint's MTP head does not draft: %s", error)
    if not methods.weight_bits(model.quantization) and (scheme is None or scheme.bits >= 16):
        config.speculative_config.custom_method = draft.COPY_METHOD


def use_text_alone(config: VllmConfig) -> None:
    least, most = draft.DEFAULT_MATCH_LENGTHS
    config.speculative_config = _speculation(
        config, method="ngram", prompt_lookup_min=least, prompt_lookup_max=most
    )


def _speculation(config: VllmConfig, **options: object) -> SpeculativeConfig:
    speculation = SpeculativeConfig(
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
        revision=config.model_config.revision,
        num_speculative_tokens=1,  # vLLM would warn that more may be rejected.
        **options,
    )
    # A step must hold a token and its drafts.
    most = config.scheduler_config.max_num_batched_tokens - 1
    speculation.num_speculative_tokens = min(_MOST_DRAFTS, most)
    return speculation


def _has_mtp_head(config: VllmConfig) -> bool:
    """Fine-tunes often keep the key in config.json, and drop the weights."""
    model = config.model_config
    if needless.mtp_layers(model) != 1 or config.load_config.load_format not in _ORDINARY_FORMATS:
        return False
    names = get_safetensors_params_metadata(model.model, revision=model.revision)
    return any(needless.predicts_further_tokens(name, model) for name in names)


def _not_about_step_size(record: logging.LogRecord) -> bool:
    """With drafts, vLLM advises steps of a size that suits GPUs."""
    return "max_num_scheduled_tokens is set to" not in str(record.msg)


logging.getLogger("vllm.config.vllm").addFilter(_not_about_step_size)
