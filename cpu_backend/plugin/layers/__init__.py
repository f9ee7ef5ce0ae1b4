"""Puts a model's layers on our kernels. Works from layer types, never from model names."""

import os
import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from cpu_backend.errors import Refusal
from cpu_backend.plugin.layers import (
    activation,
    attention,
    encoder_attention,
    linear,
    mla,
    moe,
    norm,
    rotary,
    ssm,
)
from cpu_backend.plugin.layers.binding import OwnLayer
from cpu_backend.replay import MIN_TOKENS

logger = init_logger(f"vllm.{__name__}")


def build(create: Callable[[], torch.nn.Module], config: ModelConfig) -> torch.nn.Module:
    """Construct a model whose layers our kernels can serve, or refuse it."""
    # These layers' constructors would look for kernels that vLLM's wheel lacks.
    activation.register()
    moe.register()
    with ssm.negative_eigenvalues_hidden(config.hf_text_config):
        model = create()
    for module in model.modules():
        activation.adapt(module, config.dtype)
        attention.adapt(module)
        moe.adapt(module)
        ssm.adapt(module, config.hf_text_config)
    return model


def bind(model: torch.nn.Module, config: VllmConfig) -> None:
    """Move each layer of a loaded model to our kernels, where we have one for it."""
    max_tokens = max(config.scheduler_config.max_num_batched_tokens, MIN_TOKENS)
    for module in model.modules():
        for kind in (activation, encoder_attention, linear, mla, moe, norm, ssm):
            kind.bind(module)
        rotary.bind(module, max_tokens)
        if isinstance(module, OwnLayer):
            module.bind()


@contextmanager
def refusing_failures(config: ModelConfig) -> Iterator[None]:
    """Turn the failure of a model's own code into a few lines that name the layer."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        logger.debug("The model failed", exc_info=True)
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
        layers = [type(each).__name__ for each in owners if isinstance(each, torch.nn.Module)]
        where = f"Its layer {layers[-1]}" if layers else "vLLM's code for it"
        other = "vllm" if config.using_transformers_backend() else "transformers"
        raise Refusal(
            f"{config.architectures[0]} cannot run on cpu-backend. {where} {_describe(error)}. Try "
            f"--model-impl {other}, or choose another model."
        ) from error


def _describe(error: Exception) -> str:
    if missing := re.match(r"'_OpNamespace' '(_\w+)' object has no attribute '(\w+)'", str(error)):
        return f"calls vLLM's GPU kernel {missing[1]}.{missing[2]}"
    if isinstance(error, AttributeError) and isinstance(error.obj, PreTrainedConfig):
        return f"needs the key {error.name}, which config.json lacks"
    last = traceback.extract_tb(error.__traceback__)[-1]
    # Without Triton, its kernels are plain functions, and `kernel[grid]` fails.
    if str(error) == "'function' object is not subscriptable":
        return f"calls a Triton kernel in {last.name}"
    message = textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".:")
    return f"fails in {os.path.basename(last.filename)}, line {last.lineno}, with {message}"
