"""The encoder that BERT's relatives share: each block adds its input and then normalizes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from cpu_backend.kernels import attention

Weights = Iterable[tuple[str, torch.Tensor]]
Bias = dict[str, Any]
"""The arguments of `attention.encoder_attention` that add relative positions."""


@dataclass(frozen=True)
class Sizes:
    """What the families' configurations name differently."""

    intermediate: int
    activation: str
    epsilon: float
    head_size: int
    scale: float
    positions: int
    """The rows of the table of absolute positions, if there is one."""
    first_position: int = 0
    token_types: int = 0


class EncoderLayer(nn.Module):
    def __init__(self, config: PreTrainedConfig, sizes: Sizes, prefix: str) -> None:
        super().__init__()
        hidden, heads = config.hidden_size, config.num_attention_heads
        self.qkv_proj = QKVParallelLinear(
            hidden, sizes.head_size, heads, prefix=f"{prefix}.qkv_proj"
        )
        self.attn = EncoderOnlyAttention(
            self.qkv_proj.num_heads, sizes.head_size, sizes.scale, prefix=f"{prefix}.attn"
        )
        self.o_proj = RowParallelLinear(heads * sizes.head_size, hidden, prefix=f"{prefix}.o_proj")
        self.attention_norm = nn.LayerNorm(hidden, sizes.epsilon)
        self.up_proj = ColumnParallelLinear(hidden, sizes.intermediate, prefix=f"{prefix}.up_proj")
        self.activation = get_act_fn(sizes.activation)
        self.down_proj = RowParallelLinear(sizes.intermediate, hidden, prefix=f"{prefix}.down_proj")
        self.output_norm = nn.LayerNorm(hidden, sizes.epsilon)

    def project(self, x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The queries, keys and values of this rank's heads."""
        return self.qkv_proj(x)[0].unflatten(1, (3, -1, self.attn.head_size)).unbind(1)

    def bias(self, query: torch.Tensor, key: torch.Tensor) -> Bias:
        return {}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(x)
        starts = get_forward_context().attn_metadata[self.attn.layer_name].query_start_loc
        mixed = value.new_empty(value.shape)
        attention.encoder_attention(
            mixed, query, key, value, starts, self.attn.impl.scale, **self.bias(query, key)
        )
        x = self.attention_norm(self.o_proj(mixed.flatten(1))[0] + x)
        return self.output_norm(self.down_proj(self.activation(self.up_proj(x)[0]))[0] + x)


class Encoder(nn.Module):
    """A family subclasses this. The names of its checkpoints' tensors are data."""

    layer_class: ClassVar[type[EncoderLayer]] = EncoderLayer
    renames: ClassVar[dict[str, str | None]]
    """Regular expressions, applied in order. None drops a tensor."""
    sequence_head: ClassVar[tuple[str, str]]
    """What a checkpoint calls the two layers that classify a sequence."""
    head_activation: str

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        self.config = config = vllm_config.model_config.hf_config
        self.max_length: int = vllm_config.model_config.max_model_len
        self.sizes = sizes = self.read_sizes()
        self.word_embeddings = VocabParallelEmbedding(config.vocab_size, config.hidden_size)
        if sizes.positions:
            self.position_embeddings = nn.Embedding(sizes.positions, config.hidden_size)
        if sizes.token_types:
            self.token_type_embeddings = nn.Embedding(sizes.token_types, config.hidden_size)
        self.embedding_norm = nn.LayerNorm(config.hidden_size, sizes.epsilon)
        self.layers = nn.ModuleList(
            self.layer_class(config, sizes, f"{prefix}.layers.{index}")
            for index in range(config.num_hidden_layers)
        )

    def read_sizes(self) -> Sizes:
        raise NotImplementedError

    def convert(self, weights: Weights) -> Weights:
        """Rearrange the tensors that renaming cannot fit."""
        return weights

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, token_types: torch.Tensor | None
    ) -> torch.Tensor:
        x = self.word_embeddings(input_ids)
        if first := self.sizes.first_position:
            positions = positions + first
        if self.sizes.positions:
            x = x + self.position_embeddings(positions)
        if self.sizes.token_types and token_types is not None:
            x = x + self.token_type_embeddings(token_types.clamp(max=self.sizes.token_types - 1))
        return self.run_layers(self.embedding_norm(x), positions)

    def run_layers(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x
