"""How much memory and arithmetic a model's weights stand for."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from cpu_backend.kernels.linear import PackedWeight
from cpu_backend.plugin.layers.linear import (
    PackedEmbeddingMethod,
    PackedLinearMethod,
    packed_weight,
)
from cpu_backend.plugin.layers.moe import PackedMoEMethod


@dataclass(frozen=True)
class WeightStats:
    held_bytes: int
    streamed_bytes: int  # Read for one token: no idle expert, and no table that is only looked up.
    multiply_adds: int  # For one token, the head included.
    head_multiply_adds: int


def weight_stats(model: torch.nn.Module, computes_logits: bool) -> WeightStats:
    linears = _layers(model, PackedLinearMethod)
    tables = _layers(model, PackedEmbeddingMethod)
    # A model with tied weights may have no head, and multiply by its embedding instead.
    heads = [table for table in tables if isinstance(table, ParallelLMHead)] or tables[:1]
    if not computes_logits:
        heads = []
    stacks = [
        (weight.packed, layer.top_k)
        for layer in _layers(model, PackedMoEMethod)
        for weight in layer.parameters(recurse=False)
        if hasattr(weight, "packed")
    ]
    held = sum(stack.data.nbytes for stack, _ in stacks)
    chosen = sum(stack.data.nbytes // stack.stacked * count for stack, count in stacks)
    return WeightStats(
        held_bytes=_bytes(linears + tables) + held + sum(p.nbytes for p in model.parameters()),
        streamed_bytes=_bytes(linears + heads) + chosen,
        multiply_adds=_multiply_adds(linears + heads)
        + sum(stack.outputs * stack.inputs * count for stack, count in stacks),
        head_multiply_adds=_multiply_adds(heads),
    )


def _layers(model: torch.nn.Module, method: type) -> list[LinearBase]:
    return [m for m in model.modules() if isinstance(getattr(m, "quant_method", None), method)]


def _distinct(layers: list[torch.nn.Module]) -> Iterable[PackedWeight]:
    return {id(packed): packed for packed in map(packed_weight, layers)}.values()


def _bytes(layers: list[torch.nn.Module]) -> int:
    return sum(packed.data.nbytes for packed in _distinct(layers))


def _multiply_adds(layers: list[torch.nn.Module]) -> int:
    return sum(packed.outputs * packed.inputs for packed in _distinct(layers))
