"""Linear layers, embeddings and output heads on packed weights.

The packed form hangs on the weight's Parameter, so tied layers share it as they shared that.
"""

from collections.abc import Callable

import torch
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from cpu_backend.kernels import linear


def packed_weight(layer: torch.nn.Module) -> linear.PackedWeight:
    return layer.weight.packed  # type: ignore[union-attr, return-value]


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


class PackedEmbeddingMethod(UnquantizedEmbeddingMethod):
    def __init__(self, pack: Callable[[], None]) -> None:
        super().__init__()
        self._pack = pack

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        self._pack()

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # Logits stay in float32: bfloat16 would round one of 20 to the nearest eighth.
        return linear.linear(x, packed_weight(layer), bias, out_dtype=torch.float32)

    def embedding(self, layer: torch.nn.Module, input_: torch.Tensor) -> torch.Tensor:
        return linear.embedding(input_, packed_weight(layer), layer.weight.dtype)  # type: ignore[arg-type]
