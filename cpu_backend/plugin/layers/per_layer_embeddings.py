"""Gives each layer its own embedding of the token, where vLLM's model forgets to."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.config import ModelConfig


def adapt(module: torch.nn.Module, config: ModelConfig) -> None:
    """vLLM's Gemma 3n looks them up only in its multimodal form."""
    is_decoder = hasattr(module, "embed_tokens_per_layer") and hasattr(module, "altup_embed")
    if is_decoder and not config.is_multimodal_model:
        module.forward = partial(_with_embeddings, module, module.forward)


def _with_embeddings(
    module: Any, forward: Callable[..., object], input_ids: torch.Tensor | None, **inputs: object
) -> object:
    if input_ids is None:
        raise ValueError("each layer embeds the token ids, so --enable-prompt-embeds cannot work")
    rows = module.get_per_layer_input_embeddings(input_ids)
    inputs["per_layer_inputs"] = rows.unflatten(-1, (module.config.num_hidden_layers, -1))
    return forward(input_ids=input_ids, **inputs)
