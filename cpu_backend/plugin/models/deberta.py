"""DeBERTa 1 to 3: queries and keys also meet the embedding of their relative position."""

from typing import ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.linear import ColumnParallelLinear, ReplicatedLinear

from cpu_backend.errors import Refusal
from cpu_backend.kernels import linear
from cpu_backend.plugin.layers.binding import OwnLayer
from cpu_backend.plugin.models.encoder import Bias, Encoder, EncoderLayer, Sizes, Weights


def _terms(config: PreTrainedConfig) -> list[str]:
    """`c2p` is the query's content against positions, and `p2c` positions against the key's."""
    return [term for term in ("c2p", "p2c") if term in (config.pos_att_type or ())]


class DebertaLayer(EncoderLayer):
    def __init__(self, config: PreTrainedConfig, sizes: Sizes, prefix: str) -> None:
        super().__init__(config, sizes, prefix)
        self.terms = _terms(config) if config.relative_attention else []
        self.position_projections = nn.ModuleDict()
        for term in () if getattr(config, "share_att_key", False) else self.terms:
            self.position_projections[term] = ColumnParallelLinear(
                config.hidden_size,
                config.num_attention_heads * sizes.head_size,
                bias=term == "p2c" or config.model_type != "deberta",
                prefix=f"{prefix}.position_projections.{term}",
            )

    def project_positions(self, embeddings: torch.Tensor, buckets: torch.Tensor) -> None:
        """The positions' keys and queries are the same in every step."""
        shared = dict(zip(("p2c", "c2p"), self.project(embeddings), strict=False))
        self.buckets, self.heads = buckets, torch.arange(self.attn.num_heads)
        self.tables: dict[str, linear.PackedWeight] = {}
        for term in self.terms:
            rows = shared[term]
            if term in self.position_projections:
                rows = self.position_projections[term](embeddings)[0].view(rows.shape)
            self.tables[term] = linear.pack(rows.transpose(0, 1).contiguous())

    def bias(self, query: torch.Tensor, key: torch.Tensor) -> Bias:
        bias = {}
        for term, name, x in (("c2p", "by_query", query), ("p2c", "by_key", key)):
            if term in self.terms:
                heads = self.heads.expand(len(x), -1)
                bias[name] = linear.grouped_linear(x, heads, self.tables[term], None, torch.float32)
                bias["buckets"] = self.buckets
        return bias


class _Convolution(nn.Module):
    """Mixes each token with its two neighbours, beside the first layer of the largest models."""

    def __init__(self, config: PreTrainedConfig, prefix: str) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.conv = ReplicatedLinear(3 * hidden, hidden, prefix=f"{prefix}.conv")
        self.activation = get_act_fn(getattr(config, "conv_act", "tanh"))
        self.LayerNorm = nn.LayerNorm(hidden, config.layer_norm_eps)

    def forward(
        self, x: torch.Tensor, residual: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        follows = (positions > 0)[:, None]
        before = torch.where(follows, x.roll(1, 0), 0)
        after = torch.where(follows, x, 0).roll(-1, 0)
        mixed = self.conv(torch.cat((before, x, after), dim=1))[0]
        return self.LayerNorm(residual + self.activation(mixed))


class Deberta(Encoder, OwnLayer):
    layer_class = DebertaLayer
    renames: ClassVar[dict[str, str | None]] = {
        r"^(cls|lm_predictions|mask_predictions|config)\b.*|.*\._weight$": None,
        r"\.attention\.self\.([qkv])(uery|ey|alue)_proj\.": r".\1_proj.",
        r"\.attention\.self\.pos_(key_)?proj\.": ".position_projections.c2p.",
        r"\.attention\.self\.pos_q(uery)?_proj\.": ".position_projections.p2c.",
        r"\.attention\.output\.dense\.": ".o_proj.",
        r"\.attention\.output\.LayerNorm\.": ".attention_norm.",
    }
    sequence_head = ("pooler.dense", "classifier")

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__(vllm_config, prefix)
        config = self.config
        _refuse_rare_settings(config)
        self.head_activation = config.pooler_hidden_act
        if not self.sizes.positions:  # Published checkpoints have the table all the same.
            self.renames = {r".*\.position_embeddings\..*": None, **self.renames}  # type: ignore[misc]
        self._reach = config.max_relative_positions
        self._reach = self._reach if self._reach > 0 else config.max_position_embeddings
        self._log_buckets = max(getattr(config, "position_buckets", 0), 0)
        if config.relative_attention:
            rows = 2 * (self._log_buckets or self._reach)
            self.rel_embeddings = nn.Embedding(rows, config.hidden_size)
        normed = "layer_norm" in getattr(config, "norm_rel_ebd", "").lower()
        self.LayerNorm = (
            nn.LayerNorm(config.hidden_size, config.layer_norm_eps) if normed else nn.Identity()
        )
        convolves = getattr(config, "conv_kernel_size", 0) > 0
        self.conv = _Convolution(config, f"{prefix}.conv") if convolves else None

    def read_sizes(self) -> Sizes:
        config = self.config
        head_size = config.hidden_size // config.num_attention_heads
        head_size = getattr(config, "attention_head_size", head_size)
        return Sizes(
            intermediate=config.intermediate_size,
            activation=config.hidden_act,
            epsilon=config.layer_norm_eps,
            head_size=head_size,
            scale=(head_size * (1 + len(_terms(config)))) ** -0.5,
            positions=config.max_position_embeddings if config.position_biased_input else 0,
            token_types=config.type_vocab_size,
        )

    def convert(self, weights: Weights) -> Weights:
        for name, tensor in weights:
            layer, _, part = name.partition("attention.self.")
            if part == "in_proj.weight":  # The first DeBERTa fuses them head by head.
                by_head = tensor.unflatten(0, (self.config.num_attention_heads, 3, -1))
                for letter, rows in zip("qkv", by_head.unbind(1), strict=True):
                    yield f"{layer}{letter}_proj.weight", rows.flatten(0, 1)
                yield f"{layer}k_proj.bias", torch.zeros(len(tensor) // 3)
            elif part in ("q_bias", "v_bias"):
                yield f"{layer}{part[0]}_proj.bias", tensor
            elif name.endswith("conv.conv.weight"):
                yield name, tensor.transpose(1, 2).flatten(1)
            else:
                yield name, tensor

    @torch.no_grad()
    def bind(self) -> None:
        if not self.config.relative_attention:
            return
        embeddings = self.LayerNorm(self.rel_embeddings.weight.detach())
        distances = torch.arange(self.max_length, -self.max_length - 1, -1)  # Query less key.
        if self._log_buckets:
            distances = make_log_bucket_position(distances, self._log_buckets, self._reach)
        buckets = (distances.int() + len(embeddings) // 2).clamp(0, len(embeddings) - 1)
        for layer in self.layers:
            assert isinstance(layer, DebertaLayer)
            layer.project_positions(embeddings, buckets)

    def run_layers(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        for index, layer in enumerate(self.layers):
            x = self.conv(x, layer(x), positions) if index == 0 and self.conv else layer(x)
        return x


def _refuse_rare_settings(config: PreTrainedConfig) -> None:
    known = {
        "talking_head": (False,),
        "embedding_size": (config.hidden_size,),
        "conv_kernel_size": (0, 3),
        "conv_groups": (1,),
        "z_steps": (0, 1),
    }
    for key, values in known.items():
        if (value := getattr(config, key, values[0])) not in values:
            raise Refusal(
                f"This DeBERTa model has {key}: {value}, which cpu-backend does not support. "
                "Choose another model."
            )
