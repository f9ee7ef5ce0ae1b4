"""vLLM's layers with a state, on our kernels: Mamba2, gated delta-net and short convolution."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional
from transformers import PreTrainedConfig
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend

from cpu_backend.errors import Refusal
from cpu_backend.kernels import norm, ssm
from cpu_backend.plugin.layers.attention import PagedMetadataBuilder
from cpu_backend.plugin.layers.binding import OwnLayer

_L2_EPSILON = 1e-6
_NEGATIVE_EIGENVALUES = "linear_allow_neg_eigval"


class SSMBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_STATE"

    @staticmethod
    def get_builder_cls() -> type[PagedMetadataBuilder]:
        return PagedMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class Taps(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def of(cls, layer: LinearBase) -> "Taps":
        weight = layer.weight.detach().flatten(1).T.float().contiguous()
        return cls(weight, None if layer.bias is None else layer.bias.detach().float())


@contextmanager
def negative_eigenvalues_hidden(config: PreTrainedConfig) -> Iterator[None]:
    """Given this setting, vLLM's delta-net layer asks for Triton as it is built."""
    is_set = getattr(config, _NEGATIVE_EIGENVALUES, False)
    if is_set:
        setattr(config, _NEGATIVE_EIGENVALUES, False)
    try:
        yield
    finally:
        if is_set:
            setattr(config, _NEGATIVE_EIGENVALUES, True)


def adapt(module: torch.nn.Module, config: PreTrainedConfig) -> None:
    if not isinstance(module, MambaBase):
        return
    if not isinstance(module, OwnLayer) and _binder(module) is None:
        raise Refusal(
            f"This model has {type(module).__name__} layers, which cpu-backend has no kernel for. "
            "Its recurrent layers are Mamba1, Mamba2, gated delta-net and short convolution. "
            "Choose another model."
        )
    module.get_attn_backend = lambda: SSMBackend
    # States are kept only at the end of a step, so the scheduler ends steps where blocks do.
    module.get_cache_checkpoint_alignment = lambda: None
    module.num_spec = 0
    module.get_kv_cache_config = partial(_without_drafts, module.get_kv_cache_config)
    if getattr(config, _NEGATIVE_EIGENVALUES, False):
        module.beta_scale = 2.0
    # vLLM passes over these limits. Only Zamba2 has its lower one under another name.
    least = config.time_step_min if config.model_type == "zamba2" else 0
    module.time_limits = getattr(config, "time_step_limit", None) or (least, math.inf)


def bind(module: torch.nn.Module) -> None:
    if isinstance(module, MambaBase) and (binder := _binder(module)):
        binder(module)


def _binder(module: MambaBase) -> Callable[[MambaBase], None] | None:
    """By name, since importing these classes takes seconds that other models should not pay."""
    kinds = (each for each in type(module).__mro__ if each.__name__ in _BINDERS)
    kind: type[MambaBase] | None = next(kinds, None)
    return _BINDERS[kind.__name__] if kind and type(module).forward is kind.forward else None


class State(NamedTuple):
    """The last arguments of each kernel with a state."""

    states: torch.Tensor
    block_table: torch.Tensor
    query_starts: torch.Tensor
    seq_lens: torch.Tensor
    block_size: int
    draft_states: torch.Tensor | None
    draft_rows: torch.Tensor | None


def state_of(layer: MambaBase, number: int) -> State:
    """One of the layer's states, and where the batch's requests are in it."""
    step = get_forward_context().attn_metadata[layer.prefix]
    states = layer.kv_cache[number].flatten(1)
    drafts = None if step.draft_rows is None else layer.draft_states[number]
    paging: tuple[torch.Tensor, torch.Tensor, torch.Tensor] = step.paging
    return State(states, *paging, step.block_size, drafts, step.draft_rows)


@contextmanager
def drafts_hidden(config: VllmConfig) -> Iterator[None]:
    """For drafts, vLLM would widen each state and reserve copies of it for each request.

    Ours lie apart from the cache. Wider states would also change the block size, and so the bits.
    """
    speculation, config.speculative_config = config.speculative_config, None
    try:
        yield
    finally:
        config.speculative_config = speculation


def _without_drafts(cache_config_of: Callable[[VllmConfig], object], config: VllmConfig) -> object:
    with drafts_hidden(config):
        return cache_config_of(config)


def _bind_mamba2(layer: MambaBase) -> None:
    constants = (layer.A.detach().float(), layer.dt_bias.detach().float())
    layer.conv_ssm_forward = partial(_mamba2, layer, Taps.of(layer.conv1d), *constants)


def _mamba2(
    layer: MambaBase,
    taps: Taps,
    rates: torch.Tensor,
    time_bias: torch.Tensor,
    projected_states: torch.Tensor,
    output: torch.Tensor,
) -> None:
    widths = (layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size)
    _, mixed, time = projected_states.split(widths, dim=-1)
    mixed = functional.silu(ssm.convolve(mixed, taps.weight, taps.bias, *state_of(layer, 0)))
    value, key, query = layer.split_hidden_states_B_C_fn(mixed)
    value = value.unflatten(1, (-1, layer.head_dim))
    key, query = (each.unflatten(1, (-1, layer.ssm_state_size)) for each in (key, query))
    time = functional.softplus(time + time_bias).clamp(*layer.time_limits)
    result = ssm.recur(query, key, value, (time * rates).exp(), time, False, *state_of(layer, 1))
    output.copy_((result + value * layer.D[:, None]).flatten(1))


def _bind_delta_net(layer: MambaBase) -> None:
    # An RMS norm with these weights gives a key length 1, and a query the usual scale as well.
    size = layer.head_k_dim
    lengths = [torch.full((size,), each, dtype=torch.float32) for each in (1 / size, size**-0.5)]
    constants = (-layer.A_log.detach().float().exp(), layer.dt_bias.detach().float(), lengths)
    layer._forward_method = partial(_delta_net, layer, Taps.of(layer.conv1d), *constants)


def _delta_net(
    layer: MambaBase,
    taps: Taps,
    rates: torch.Tensor,
    time_bias: torch.Tensor,
    lengths: list[torch.Tensor],
    hidden_states: torch.Tensor,
) -> torch.Tensor:
    keys, values = layer.key_dim // layer.tp_size, layer.value_dim // layer.tp_size
    wide, narrow = layer.in_proj_qkvz(hidden_states)[0], layer.in_proj_ba(hidden_states)[0]
    if layer.gqa_interleaved_layout:
        *parts, gate, gain, time = layer.fix_query_key_value_ordering(wide, narrow)
        mixed = torch.cat([part.flatten(1) for part in parts], dim=-1)
    else:
        mixed, gate = wide.split((2 * keys + values, values), dim=-1)
        gain, time = narrow.chunk(2, dim=-1)
    mixed = functional.silu(ssm.convolve(mixed, taps.weight, taps.bias, *state_of(layer, 0)))
    *pair, value = mixed.split((keys, keys, values), dim=-1)
    query, key = (
        norm.rms_norm(x.unflatten(1, (-1, len(length))), length, _L2_EPSILON / len(length))
        for x, length in zip(pair, lengths, strict=True)
    )
    value = value.unflatten(1, (-1, layer.head_v_dim))
    decay = (functional.softplus(time + time_bias) * rates).exp()
    gain = gain.float().sigmoid()
    if layer.beta_scale != 1:
        gain = gain * layer.beta_scale
    result = ssm.recur(query, key, value, decay, gain, True, *state_of(layer, 1))
    return layer.out_proj(layer.norm(result, gate.reshape(result.shape)).flatten(1))[0]


def _bind_short_convolution(layer: MambaBase) -> None:
    layer.forward = partial(_short_convolution, layer, Taps.of(layer.conv))


def _short_convolution(
    layer: MambaBase, taps: Taps, hidden_states: torch.Tensor, output: torch.Tensor
) -> None:
    before, after, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    mixed = ssm.convolve(before * x, taps.weight, taps.bias, *state_of(layer, 0))
    output.copy_(layer.out_proj(after * mixed)[0])


_BINDERS = {
    "MambaMixer2": _bind_mamba2,
    "OlmoHybridGatedDeltaNetAttention": _bind_delta_net,
    "QwenGatedDeltaNetAttention": _bind_delta_net,
    "ShortConv": _bind_short_convolution,
}
