"""Linear layers, embeddings and output heads on packed weights.

The packed form hangs on the weight's Parameter, so tied layers share it as they shared that.
"""

from collections.abc import Callable
from functools import partial

import torch
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear
from cpu_backend.plugin.layers.binding import computes_like, replace_forward


def packed_weight(layer: LinearBase | VocabParallelEmbedding) -> linear.PackedWeight:
    return layer.weight.packed


def _table(layer: VocabParallelEmbedding) -> linear.PackedWeight:
    """While a drafter's copy stands in for a tied head, rows still come from the original."""
    return getattr(layer.weight, "original", layer.weight.packed)


class PackedLinearMethod(UnquantizedLinearMethod):
    def __init__(self, pack: Callable[[], None]) -> None:
        super().__init__()
        self._pack = pack

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._pack()

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return linear.linear(x, packed_weight(layer), bias)


class UnpackedLinearMethod(UnquantizedLinearMethod):
    """For a weight that its parent layer reads. vLLM would hand it to kernels that it lacks."""

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        pass

    def apply(
        self, layer: LinearBase, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return torch.nn.functional.linear(x, layer.weight, bias)


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def __init__(self, pack: Callable[[], None]) -> None:
        super().__init__()
        self._pack = pack

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._pack()

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        if bias is None:  # Some of vLLM's models, such as Phi-MoE, load one and do not pass it.
            bias = getattr(layer, "bias", None)
        # Logits stay in float32: bfloat16 would round one of 20 to the nearest eighth.
        return linear.linear(x, packed_weight(layer), bias, out_dtype=torch.float32)

    def embedding(self, layer: VocabParallelEmbedding, input_: torch.Tensor) -> torch.Tensor:
        return linear.embedding(input_, _table(layer), layer.weight.dtype)


def bind(module: VocabParallelEmbedding) -> None:
    is_torchs = isinstance(module, torch.nn.Embedding) and not hasattr(module, "quant_method")
    if is_torchs and hasattr(module.weight, "packed"):
        _bind_tied_table(module)
    # The kernel masks the ids of other ranks' shards, which vLLM does in a dozen ops.
    sharded = computes_like(module, VocabParallelEmbedding) and module.tp_size > 1
    if sharded and not module.num_added_embeddings and not getattr(module, "parallel_group", None):
        module.forward = partial(_look_up_shard, module)


def _bind_tied_table(module: VocabParallelEmbedding) -> None:
    """A head has packed the weight of torch's own embedding."""
    if not computes_like(module, torch.nn.Embedding):
        raise Refusal(
            f"This model ties its output head to a {type(module).__name__}, which cpu-backend "
            "cannot pack. Choose another model."
        )
    dtype = module.weight.dtype
    replace_forward(module, lambda ids: linear.embedding(ids, _table(module), dtype))


def _look_up_shard(layer: VocabParallelEmbedding, input_: torch.Tensor) -> torch.Tensor:
    first = layer.shard_indices.org_vocab_start_index
    rows = linear.embedding(input_, _table(layer), layer.weight.dtype, first)
    return (
        tensor_model_parallel_all_reduce(rows) if getattr(layer, "reduce_results", True) else rows
    )
