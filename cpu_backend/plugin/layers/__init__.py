"""Puts a model's layers on our kernels. Works from layer types, never from model names."""

import os
import re
import textwrap
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedConfig
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger

from cpu_backend.errors import Refusal, Unbuildable
from cpu_backend.plugin.layers import (
    activation,
    attention,
    encoder_attention,
    linear,
    mla,
    moe,
    norm,
    per_layer_embeddings,
    rotary,
    ssm,
    transformers_backend,
)
from cpu_backend.plugin.layers.binding import OwnLayer
from cpu_backend.replay import MIN_TOKENS

logger = init_logger(f"vllm.{__name__}")


class _RealIntegers(TorchFunctionMode):
    """vLLM builds a tower that is switched off on the meta device, where sizes have no value."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and type(args[0]) is int:
            kwargs = {**(kwargs or {}), "device": "cpu"}
        return func(*args, **(kwargs or {}))


def build(create: Callable[[], torch.nn.Module], config: ModelConfig) -> torch.nn.Module:
    """Construct a model whose layers our kernels can serve, or refuse it."""
    # These layers' constructors would look for kernels that vLLM's wheel lacks.
    activation.register()
    moe.register()
    with ssm.negative_eigenvalues_hidden(config.hf_text_config), _RealIntegers():
        model = create()
    for module in model.modules():
        activation.adapt(module, config.dtype)
        attention.adapt(module)
        moe.adapt(module)
        per_layer_embeddings.adapt(module, config)
        ssm.adapt(module, config.hf_text_config)
    transformers_backend.require_faithful(model, config)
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
        cure = "Choose another model"
        if config.model_impl != "auto":
            cure = "Remove --model-impl, or choose another model"
        elif _lacks_key(error):
            cure = "Copy the key from the config.json that the model was published with"
        raise Unbuildable(
            f"{config.architectures[0]} cannot run on cpu-backend. {where} {_describe(error)}. "
            f"{cure}."
        ) from error


def _lacks_key(error: Exception) -> TypeGuard[AttributeError]:
    return isinstance(error, AttributeError) and isinstance(error.obj, PreTrainedConfig)


def _describe(error: Exception) -> str:
    if missing := re.match(r"'_OpNamespace' '(_\w+)' object has no attribute '(\w+)'", str(error)):
        return f"calls vLLM's GPU kernel {missing[1]}.{missing[2]}"
    if _lacks_key(error):
        return f"needs the key {error.name}, which config.json lacks"
    last = traceback.extract_tb(error.__traceback__)[-1]
    # Without Triton, its kernels are plain functions, and `kernel[grid]` fails.
    if str(error) == "'function' object is not subscriptable":
        return f"calls a Triton kernel in {last.name}"
    message = textwrap.shorten(f"{type(error).__name__}: {error}", 300).rstrip(".:")
    return f"fails in {os.path.basename(last.filename)}, line {last.lineno}, with {message}"
