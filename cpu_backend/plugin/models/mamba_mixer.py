"""The selective state-space layer of Mamba1."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.distributed import divide
from vllm.model_executor.layers.activation import get_act_fn
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
from vllm.model_executor.model_loader.weight_utils import sharded_weight_loader
from vllm.model_executor.utils import set_weight_attrs
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum

from cpu_backend.kernels import ssm
from cpu_backend.plugin.layers.binding import OwnLayer
from cpu_backend.plugin.layers.ssm import Taps, state_of


@dataclass(frozen=True)
class MixerSizes:
    channels: int
    state: int
    taps: int
    time_rank: int
    convolution_bias: bool
    projection_bias: bool
    epsilon: float | None
    """Of the norms of the time step, key and query, if there are any."""
    norm_weights: bool = False

    def state_shapes(self, config: VllmConfig) -> tuple[tuple[int, int], ...]:
        own = divide(self.channels, config.parallel_config.tensor_parallel_size)
        return (self.taps - 1, own), (self.state, own)


def state_dtypes(config: VllmConfig) -> tuple[torch.dtype, ...]:
    cache = config.cache_config
    return MambaStateDtypeCalculator.mamba2_state_dtype(
        config.model_config.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )


def _by_channel(*shape: int) -> nn.Parameter:
    """A float32 parameter, of which each rank holds its own channels."""
    parameter = nn.Parameter(torch.empty(shape, dtype=torch.float32))
    set_weight_attrs(parameter, {"weight_loader": sharded_weight_loader(0)})
    return parameter


class MambaMixer(OwnLayer, MambaBase):
    mamba_type = MambaAttentionBackendEnum.MAMBA2  # vLLM has no name left for the first.

    def __init__(self, config: VllmConfig, sizes: MixerSizes, prefix: str) -> None:
        super().__init__()
        text, channels, bias = config.model_config.hf_config, sizes.channels, sizes.projection_bias
        self.prefix, self._widths = prefix, (sizes.time_rank, sizes.state, sizes.state)
        self._shapes, self._dtypes = sizes.state_shapes(config), state_dtypes(config)
        own = self._shapes[0][1]
        self.in_proj = MergedColumnParallelLinear(
            text.hidden_size, [channels] * 2, bias, prefix=f"{prefix}.in_proj"
        )
        self.conv1d = nn.Module()
        self.conv1d.weight = _by_channel(own, 1, sizes.taps)
        self.conv1d.register_parameter("bias", _by_channel(own) if sizes.convolution_bias else None)
        self.activation = get_act_fn(text.hidden_act)
        self.x_proj = RowParallelLinear(
            channels, sum(self._widths), bias=False, prefix=f"{prefix}.x_proj"
        )
        self.dt_layernorm, self.b_layernorm, self.c_layernorm = (
            nn.Identity()
            if sizes.epsilon is None
            else RMSNorm(width, sizes.epsilon, has_weight=sizes.norm_weights)
            for width in self._widths
        )
        self.dt_proj = ColumnParallelLinear(sizes.time_rank, channels, prefix=f"{prefix}.dt_proj")
        self.A_log, self.D = _by_channel(own, sizes.state), _by_channel(own)
        self.out_proj = RowParallelLinear(
            channels, text.hidden_size, bias, prefix=f"{prefix}.out_proj"
        )
        self.kv_cache = (torch.tensor([]), torch.tensor([]))
        config.compilation_config.static_forward_context[prefix] = self

    def get_state_shape(self) -> tuple[tuple[int, int], ...]:
        return self._shapes

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return self._dtypes

    def bind(self) -> None:
        self._taps = Taps.of(self.conv1d)
        self._rates = -self.A_log.detach().exp().T.contiguous()

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x, gate = self.in_proj(hidden_states)[0].chunk(2, dim=-1)
        x = self.activation(ssm.convolve(x, self._taps.weight, self._taps.bias, *state_of(self, 0)))
        time, key, query = self.x_proj(x)[0].split(self._widths, dim=-1)
        time = functional.softplus(self.dt_proj(self.dt_layernorm(time))[0].float())
        query, key = self.c_layernorm(query), self.b_layernorm(key)
        result = ssm.selective_scan(x, time, query, key, self._rates, *state_of(self, 1))
        return self.out_proj(((result + x * self.D) * functional.silu(gate)).to(x.dtype))[0]
