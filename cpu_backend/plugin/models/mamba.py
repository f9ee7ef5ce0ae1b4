"""The models that are built on Mamba1 layers: Mamba, Falcon Mamba and Jamba."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.model_executor.layers.activation import get_act_and_mul_fn
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.mamba.mamba_utils import (
    MambaStateCopyFunc,
    MambaStateCopyFuncCalculator,
)
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import (
    HasInnerState,
    IsAttentionFree,
    IsHybrid,
    SupportsMambaPrefixCaching,
)
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, maybe_prefix

from cpu_backend.plugin.models.mamba_mixer import MambaMixer, MixerSizes, state_dtypes


def _mixer_sizes(config: PreTrainedConfig) -> MixerSizes:
    if config.model_type == "jamba":
        return MixerSizes(
            channels=config.mamba_expand * config.hidden_size,
            state=config.mamba_d_state,
            taps=config.mamba_d_conv,
            time_rank=config.mamba_dt_rank,
            convolution_bias=config.mamba_conv_bias,
            projection_bias=config.mamba_proj_bias,
            epsilon=config.rms_norm_eps,
            norm_weights=True,
        )
    return MixerSizes(
        channels=config.intermediate_size,
        state=config.state_size,
        taps=config.conv_kernel,
        time_rank=int(config.time_step_rank),
        convolution_bias=config.use_conv_bias,
        projection_bias=config.use_bias,
        epsilon=getattr(config, "mixer_rms_eps", None),
    )


class _MambaLayer(nn.Module):
    def __init__(self, config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        text = config.model_config.hf_config
        self.norm = RMSNorm(text.hidden_size, text.layer_norm_epsilon)
        self.mixer = MambaMixer(config, _mixer_sizes(text), f"{prefix}.mixer")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The residual stream is float32."""
        return x + self.mixer(self.norm(x).to(self.norm.weight.dtype))


class _Attention(nn.Module):
    """Jamba's has no positions."""

    def __init__(self, config: VllmConfig, prefix: str) -> None:
        super().__init__()
        text = config.model_config.hf_config
        hidden, heads = text.hidden_size, text.num_attention_heads
        size = getattr(text, "head_dim", hidden // heads)
        self.qkv_proj = qkv = QKVParallelLinear(
            hidden, size, heads, text.num_key_value_heads, bias=False, prefix=f"{prefix}.qkv_proj"
        )
        self.attn = Attention(
            qkv.num_heads,
            size,
            size**-0.5,
            qkv.num_kv_heads,
            cache_config=config.cache_config,
            prefix=f"{prefix}.attn",
        )
        self.o_proj = RowParallelLinear(heads * size, hidden, False, prefix=f"{prefix}.o_proj")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.qkv_proj(x)[0].split(self.qkv_proj.output_partition_sizes, dim=-1)
        return self.o_proj(self.attn(*parts))[0]


class _MLP(nn.Module):
    def __init__(self, config: PreTrainedConfig, prefix: str) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = MergedColumnParallelLinear(
            hidden, [inner] * 2, bias=False, prefix=f"{prefix}.gate_up_proj"
        )
        self.activation = get_act_and_mul_fn(config.hidden_act)
        self.down_proj = RowParallelLinear(inner, hidden, bias=False, prefix=f"{prefix}.down_proj")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self.activation(self.gate_up_proj(x)[0]))[0]


class _Experts(nn.Module):
    def __init__(self, config: PreTrainedConfig, prefix: str) -> None:
        super().__init__()
        self.router = ReplicatedLinear(
            config.hidden_size, config.num_experts, bias=False, prefix=f"{prefix}.router"
        )
        self.experts = FusedMoEFactory(
            num_experts=config.num_experts,
            top_k=config.num_experts_per_tok,
            hidden_size=config.hidden_size,
            intermediate_size=config.intermediate_size,
            renormalize=False,
            activation=config.hidden_act,
            prefix=f"{prefix}.experts",
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.experts(x, self.router(x)[0])


class _JambaLayer(nn.Module):
    def __init__(self, config: VllmConfig, index: int, prefix: str) -> None:
        super().__init__()
        text = config.model_config.hf_config
        self.input_layernorm = RMSNorm(text.hidden_size, text.rms_norm_eps)
        self.mixer = (
            _Attention(config, f"{prefix}.mixer")
            if text.layers_block_type[index] == "attention"
            else MambaMixer(config, _mixer_sizes(text), f"{prefix}.mixer")
        )
        self.pre_ff_layernorm = RMSNorm(text.hidden_size, text.rms_norm_eps)
        kind = _Experts if text.layers_num_experts[index] > 1 else _MLP
        self.feed_forward = kind(text, f"{prefix}.feed_forward")

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        dtype = self.input_layernorm.weight.dtype
        x = x + self.mixer(self.input_layernorm(x).to(dtype))
        return x + self.feed_forward(self.pre_ff_layernorm(x).to(dtype))


class _Decoder(nn.Module, HasInnerState, SupportsMambaPrefixCaching):
    layer_class: ClassVar[type[nn.Module]]
    epsilon_key: ClassVar[str]
    hf_to_vllm_mapper: ClassVar[WeightsMapper]

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.config = text = vllm_config.model_config.hf_config
        self.embed_tokens = VocabParallelEmbedding(text.vocab_size, text.hidden_size)
        self.layers = nn.ModuleList(
            self.layer_class(vllm_config, index, maybe_prefix(prefix, f"layers.{index}"))
            for index in range(text.num_hidden_layers)
        )
        self.norm = RMSNorm(text.hidden_size, getattr(text, self.epsilon_key))
        self.lm_head = ParallelLMHead(text.vocab_size, text.hidden_size)
        if text.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.embed_tokens)
        self.logits_processor = LogitsProcessor(text.vocab_size)

    @classmethod
    def get_mamba_state_shape_from_config(cls, config: VllmConfig) -> tuple[tuple[int, int], ...]:
        return _mixer_sizes(config.model_config.hf_config).state_shapes(config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, config: VllmConfig) -> tuple[torch.dtype, ...]:
        return state_dtypes(config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[MambaStateCopyFunc, ...]:
        return MambaStateCopyFuncCalculator.mamba2_state_copy_func()

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.embed_tokens(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x = (self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds).float()
        for layer in self.layers:
            x = layer(x)
        return self.norm(x).to(self.norm.weight.dtype)

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> set[str]:
        return AutoWeightsLoader(self).load_weights(weights, mapper=self.hf_to_vllm_mapper)


class MambaForCausalLM(_Decoder, IsAttentionFree):
    layer_class, epsilon_key = _MambaLayer, "layer_norm_epsilon"
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={
            "backbone.embeddings.": "embed_tokens.",
            "backbone.norm_f.": "norm.",
            "backbone.": "",
        }
    )


class JambaForCausalLM(_Decoder, IsHybrid):
    layer_class, epsilon_key = _JambaLayer, "rms_norm_eps"
    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_substr={".self_attn.": ".mixer.", ".mamba.": ".mixer."},
        orig_to_new_stacked={
            **{f".{each}_proj": (".qkv_proj", each) for each in "qkv"},
            "feed_forward.gate_proj": ("feed_forward.gate_up_proj", 0),
            "feed_forward.up_proj": ("feed_forward.gate_up_proj", 1),
        },
        orig_to_new_prefix={"model.final_layernorm.": "norm.", "model.": ""},
    )
