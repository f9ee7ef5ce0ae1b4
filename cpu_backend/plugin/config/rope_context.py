"""Keeps the context within what a model's rotary embedding can serve with one table.

Dynamic scaling and LongRoPE choose their table by a sequence's length. Requests share steps and
cached keys, so an engine can have only one.
"""

from collections.abc import Iterator

import torch
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.rotary_embedding import (
    DynamicNTKScalingRotaryEmbedding,
    Phi3LongRoPEScaledRotaryEmbedding,
    RotaryEmbedding,
)
from vllm.transformers_utils.config import iter_rope_parameters

from cpu_backend.errors import Refusal

logger = init_logger(f"vllm.{__name__}")


def keep_to_one_table(model: ModelConfig | None) -> None:
    """Shorten a default context, and refuse one that the user has named."""
    if model is None:  # vLLM builds an empty configuration to read its defaults.
        return
    for kind, length in _switches(model):
        if model.max_model_len <= length:
            continue
        if model.original_max_model_len not in (None, -1):
            raise _two_tables(kind, length, model.max_model_len)
        logger.info("The context is %d tokens, after which %s rope changes its table", length, kind)
        model.max_model_len = length


def _switches(model: ModelConfig) -> Iterator[tuple[str, int]]:
    """Each type of rope that changes its table, and the length after which it does."""
    longest = getattr(model.hf_text_config, "max_position_embeddings", model.max_model_len)
    for rope in iter_rope_parameters(model.hf_text_config):
        kind = rope.get("rope_type")
        # With an alpha, vLLM's own models scale by a constant.
        constant = "alpha" in rope and not model.using_transformers_backend()
        if kind == "dynamic" and not constant:
            yield kind, longest
        pairs = (("short_factor", "long_factor"), ("short_mscale", "long_mscale"))
        if kind == "longrope" and any(rope.get(a) != rope.get(b) for a, b in pairs):
            yield kind, rope.get("original_max_position_embeddings", longest)


def require_positions(module: torch.nn.Module, context: int) -> None:
    """Refuse an attention block whose table ends before the context does.

    vLLM allows that, and a long request would end the engine.
    """
    parts = list(module.children())
    if not any(isinstance(part, AttentionLayerBase) for part in parts):
        return  # A vision tower's positions are not those of tokens.
    for part in parts:
        if (
            isinstance(part, DynamicNTKScalingRotaryEmbedding)
            and context > part.max_trained_positions
        ):
            raise _two_tables("dynamic", part.max_trained_positions, context)
        if isinstance(part, RotaryEmbedding):
            length = len(part.cos_sin_cache)
        elif isinstance(part, Phi3LongRoPEScaledRotaryEmbedding):
            length = part.max_position_embeddings
        else:
            continue
        if length < context:
            raise Refusal(
                f"vLLM's rotary embedding for this model ends at {length} positions, but the "
                f"context is {context} tokens. Pass --max-model-len {length}."
            )


def _two_tables(kind: str, length: int, context: int) -> Refusal:
    other_cure = ""
    if kind == "longrope":
        other_cure = (
            " Or, to scale short requests like long ones, give its short_ parameters the values of "
            "the long_ ones, in config.json or by --hf-overrides."
        )
    return Refusal(
        f"This model's rotary embedding ({kind}) changes once a request passes {length} tokens, "
        "but all requests must share one, so some would be answered wrongly. The context is "
        f"{context} tokens. Pass --max-model-len {length}.{other_cure}"
    )
