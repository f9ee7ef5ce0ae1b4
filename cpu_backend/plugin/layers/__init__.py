"""Puts a model's layers on our kernels. Works from layer types, never from model names."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from vllm.config import VllmConfig

from cpu_backend.errors import Refusal
from cpu_backend.plugin import compat, quantization
from cpu_backend.plugin.layers import activations, norms, rotary
from cpu_backend.plugin.layers.packing import Packer, require_finite


@contextmanager
def on_our_kernels(config: VllmConfig) -> Iterator[None]:
    """A model that vLLM loads inside this scope runs on our kernels once the scope has ended."""
    activations.register()
    models: list[torch.nn.Module] = []
    packer = Packer(quantization.weight_bits(config.model_config.quantization), config.load_config)

    def prepare(model: torch.nn.Module) -> None:
        models.append(model)
        packer.adopt(model)

    with closing(packer), compat.on_model_created(prepare):
        yield
    for model in models:
        for name, parameter in model.named_parameters():
            require_finite(name, parameter)
        for module in model.modules():
            activations.bind(module)
            norms.bind(module)
            rotary.bind(module)


@contextmanager
def refusing_gpu_kernels() -> Iterator[None]:
    """Explain the failure of a model that calls one of vLLM's compiled kernels directly."""
    try:
        yield
    except AttributeError as error:
        missing = re.match(r"'_OpNamespace' '(_\w+)' object has no attribute '(\w+)'", str(error))
        if missing is None:
            raise
        raise Refusal(
            f"This model calls vLLM's GPU kernel {missing[1]}.{missing[2]}, which cpu-backend "
            "does not replace yet. Try --model-impl transformers, or choose another model."
        ) from error
