"""MPNet: every layer adds one learned bias for each head and bucket of relative positions."""

from typing import ClassVar

import torch
from torch import nn
from transformers.models.mpnet.modeling_mpnet import MPNetEncoder
from vllm.config import VllmConfig
from vllm.distributed import get_tp_group

from cpu_backend.plugin.layers.binding import OwnLayer
from cpu_backend.plugin.models.encoder import Bias, Encoder, EncoderLayer, Sizes


class MPNetLayer(EncoderLayer):
    buckets: torch.Tensor
    table: torch.Tensor
    """[heads, buckets]"""

    def bias(self, query: torch.Tensor, key: torch.Tensor) -> Bias:
        return {"buckets": self.buckets, "by_query": self.table.expand(len(query), -1, -1)}


class MPNet(Encoder, OwnLayer):
    layer_class = MPNetLayer
    renames: ClassVar[dict[str, str | None]] = {
        r"^lm_head\..*": None,
        r"\.attention\.attn\.([qkvo])\.": r".\1_proj.",
        r"\.attention\.LayerNorm\.": ".attention_norm.",
    }
    sequence_head = ("classifier.dense", "classifier.out_proj")
    head_activation = "tanh"

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__(vllm_config, prefix)
        self.relative_attention_bias = nn.Embedding(
            self.config.relative_attention_num_buckets, self.config.num_attention_heads
        )

    def read_sizes(self) -> Sizes:
        config = self.config
        head_size = config.hidden_size // config.num_attention_heads
        return Sizes(
            intermediate=config.intermediate_size,
            activation=config.hidden_act,
            epsilon=config.layer_norm_eps,
            head_size=head_size,
            scale=head_size**-0.5,
            positions=config.max_position_embeddings,
            first_position=2,
        )

    def bind(self) -> None:
        ranks, distances = get_tp_group(), torch.arange(-self.max_length, self.max_length + 1)
        buckets = MPNetEncoder.relative_position_bucket(distances).int()
        table = self.relative_attention_bias.weight.detach().T.float() / self.sizes.scale
        table = table.chunk(ranks.world_size)[ranks.rank_in_group].contiguous()
        for layer in self.layers:
            layer.buckets, layer.table = buckets, table
