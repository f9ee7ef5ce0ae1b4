"""Puts a model's layers on our kernels. Works from layer types, never from model names."""

import re
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from safetensors import SafetensorError
from vllm.config import VllmConfig

from cpu_backend.errors import Refusal
from cpu_backend.plugin import quantization
from cpu_backend.plugin.compat.loading import choosing_files, on_model_created
from cpu_backend.plugin.layers import (
    activations,
    encoders,
    experts,
    latent,
    linear,
    norms,
    recurrent,
    rotary,
)
from cpu_backend.plugin.layers.packing import Packer, require_finite
from cpu_backend.plugin.loader import projector, token_head
from cpu_backend.plugin.loader.accounting import Ledger
from cpu_backend.plugin.rope.context import require_positions
from cpu_backend.replay import MIN_TOKENS


@contextmanager
def on_our_kernels(config: VllmConfig) -> Iterator[None]:
    """A model that vLLM loads inside this scope runs on our kernels once the scope has ended."""
    activations.register()
    experts.register()
    models: list[torch.nn.Module] = []
    ledgers: list[Ledger] = []
    packer = Packer(quantization.weight_bits(config.model_config.quantization), config.load_config)

    def prepare(model: torch.nn.Module) -> None:
        models.append(model)
        for module in model.modules():
            recurrent.require_supported(module)
            require_positions(module, config.model_config.max_model_len)
        packer.adopt(model)
        token_head.token_ids(config.model_config)  # Refuses a token that the tokenizer lacks.
        projector.require_readable(config.model_config)
        scheme = quantization.published_scheme(config.model_config)
        ledgers.append(Ledger(model, config.model_config, scheme))

    try:
        with closing(packer), on_model_created(prepare), choosing_files(config.model_config):
            yield
    except SafetensorError as error:
        raise Refusal(
            f"A file of {config.model_config.model} is cut short or damaged ({error}). Download or "
            "export the checkpoint again."
        ) from error
    for ledger in ledgers:
        ledger.settle()
    for model in models:
        for name, parameter in model.named_parameters():
            require_finite(name, parameter)
        for module in model.modules():
            for kind in (activations, encoders, experts, latent, linear, norms, recurrent):
                kind.bind(module)
            rotary.bind(module, max(config.scheduler_config.max_num_batched_tokens, MIN_TOKENS))


@contextmanager
def refusing_gpu_kernels() -> Iterator[None]:
    """Explain the failure of a model that calls one of vLLM's compiled kernels directly."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        kernel = _gpu_kernel(error)
        if kernel is None:
            raise
        raise Refusal(
            f"This model calls vLLM's GPU kernel {kernel}, which cpu-backend does not replace yet. "
            "Try --model-impl transformers, or choose another model."
        ) from error


def _gpu_kernel(error: Exception) -> str | None:
    if missing := re.match(r"'_OpNamespace' '(_\w+)' object has no attribute '(\w+)'", str(error)):
        return f"{missing[1]}.{missing[2]}"
    # Without Triton, its kernels are plain functions, and `kernel[grid]` fails.
    if str(error) == "'function' object is not subscriptable":
        return f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
    return None
