"""Which of a model's weights are matrices that our kernels multiply by, and in how many bits."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import torch
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.model_executor.parameter import BasevLLMParameter

from cpu_backend.plugin.layers.moe import PackedMoEMethod

# An error in the output head goes straight into the logits, with no later layer to average it.
_MIN_VOCABULARY_BITS = 8
_ROUTERS = ("gate", "router", "shared_expert_gate")


class Role(Enum):
    LAYER = auto()
    """A linear layer's matrix, or a stack of experts."""
    ROUTER = auto()
    """It is tiny, and an error in it sends a token to the wrong expert, so it is not quantized."""
    TABLE = auto()
    """An embedding or an output head."""
    ABSORBED = auto()
    """Latent attention packs its own copy of it."""


class Matrix(NamedTuple):
    name: str
    layer: LinearBase
    weight: BasevLLMParameter
    role: Role
    bits: int | None = None


def matrices_of(model: torch.nn.Module, bits: int | None) -> Iterator[Matrix]:
    """A weight that is tied comes once for each of its layers."""
    absorbed = {each.kv_b_proj for each in model.modules() if isinstance(each, MLAAttention)}
    layer: LinearBase
    for path, layer in model.named_modules():
        if isinstance(layer, StageMissingLayer):
            continue  # It answers for a layer that has no memory, such as an embedder's head.
        method, name = getattr(layer, "quant_method", None), f"{path}.weight"
        if type(method) is UnquantizedLinearMethod and layer.weight.ndim == 2:
            if layer in absorbed:
                yield Matrix(name, layer, layer.weight, Role.ABSORBED)
            elif not set(path.split(".")).isdisjoint(_ROUTERS):
                yield Matrix(name, layer, layer.weight, Role.ROUTER)
            else:
                yield Matrix(name, layer, layer.weight, Role.LAYER, bits)
        elif isinstance(method, PackedMoEMethod) and hasattr(layer, "w13_weight"):
            for part in ("w13_weight", "w2_weight"):
                yield Matrix(f"{path}.{part}", layer, getattr(layer, part), Role.LAYER, bits)
        elif type(method) is UnquantizedEmbeddingMethod:
            yield Matrix(
                name, layer, layer.weight, Role.TABLE, bits and max(bits, _MIN_VOCABULARY_BITS)
            )


def tower_prefixes(model: torch.nn.Module) -> tuple[str, ...]:
    return tuple(f"{name}." for name in getattr(model, "_tower_model_names", ()))


def output_heads(matrices: list[Matrix]) -> list[Matrix]:
    """A model with tied weights may have none, and multiply by its embedding instead."""
    tables = [each for each in matrices if each.role is Role.TABLE]
    return [each for each in tables if isinstance(each.layer, ParallelLMHead)] or tables[:1]


def copied_matrices(model: torch.nn.Module) -> list[Matrix]:
    """Those that a quantized copy of the model needs in order to draft."""
    every, towers = list(matrices_of(model, None)), tower_prefixes(model)
    layers = [m for m in every if m.role is Role.LAYER and not m.name.startswith(towers)]
    return list({id(each.weight): each for each in (*layers, *output_heads(every))}.values())
