"""Refuses what vLLM computes wrongly, with no error, when it runs transformers' own definition."""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.models.interfaces_base import VllmModel

from cpu_backend.errors import Refusal


def require_faithful(model: VllmModel, config: ModelConfig) -> None:
    if not config.using_transformers_backend():
        return
    text = config.hf_text_config
    if not config.use_mla and getattr(text, "v_head_dim", None) not in (
        None,
        config.get_head_size(),
    ):
        raise _refusal(config, "its values, which are narrower than its keys")
    activation = getattr(text, "hidden_act", "silu")
    is_plain_silu = activation in ("silu", "swish") and not getattr(text, "swiglu_limit", None)
    for module in model.modules():
        # vLLM gives every expert SiLU, unless the model is gpt-oss.
        is_silu = isinstance(module, RoutedExperts) and module.activation.value == "silu"
        if is_silu and not is_plain_silu:
            raise _refusal(config, "its experts' activation")
    if config.runner_type != "generate" and not any(map(_is_causal, model.modules())):
        return
    language_model = model.model.get_decoder()
    if any(isinstance(each, torch.nn.Conv1d) for each in language_model.modules()):
        raise _refusal(config, "its convolutions, whose inputs vLLM does not keep between steps")


def _is_causal(module: torch.nn.Module) -> bool:
    return isinstance(module, Attention) and module.attn_type == "decoder"


def _refusal(config: ModelConfig, part: str) -> Refusal:
    return Refusal(
        f"Through transformers' definition, {config.architectures[0]} would be wrong in {part}. "
        "Choose another model."
    )
