"""Layers with a state and no keys, on our kernels: Mamba2, gated delta-net, short convolution."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend

from cpu_backend.errors import Refusal
from cpu_backend.kernels import norm, recurrent
from cpu_backend.plugin.attention import PagedMetadataBuilder

_L2_EPSILON = 1e-6


class StateBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CPU_STATE"

    @staticmethod
    def get_builder_cls() -> type[PagedMetadataBuilder]:
        return PagedMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True


class _Taps(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor | None

    @classmethod
    def of(cls, layer: Any) -> "_Taps":
        weight = layer.weight.detach().flatten(1).T.float().contiguous()
        return cls(weight, None if layer.bias is None else layer.bias.detach().float())


def require_supported(module: Any) -> None:
    if isinstance(module, MambaBase) and _binder(module) is None:
        raise Refusal(
            f"This model has {type(module).__name__} layers, but the only recurrent layers that "
            f"cpu-backend has kernels for are {', '.join(_BINDERS)}. Choose another model."
        )


def bind(module: Any) -> None:
    if isinstance(module, MambaBase):
        _binder(module)(module)
        module.get_attn_backend = lambda: StateBackend
        # States are kept only at the end of a step, so the scheduler ends steps where blocks do.
        module.get_cache_checkpoint_alignment = lambda: None


def _binder(module: Any) -> Any:
    """By name, since importing these classes takes seconds that other models should not pay."""
    kinds = (each for each in type(module).__mro__ if each.__name__ in _BINDERS)
    kind: Any = next(kinds, None)
    return _BINDERS[kind.__name__] if kind and type(module).forward is kind.forward else None


def _state(layer: Any, number: int) -> tuple[Any, ...]:
    """One of the layer's states, and where the batch's requests are in it."""
    step = get_forward_context().attn_metadata[layer.prefix]
    return layer.kv_cache[number].flatten(1), *step.paging, step.block_size


def _bind_mamba2(layer: Any) -> None:
    constants = (layer.A.detach().float(), layer.dt_bias.detach().float())
    layer.conv_ssm_forward = partial(_mamba2, layer, _Taps.of(layer.conv1d), *constants)


def _mamba2(
    layer: Any,
    taps: _Taps,
    rates: torch.Tensor,
    time_bias: torch.Tensor,
    projected_states: torch.Tensor,
    output: torch.Tensor,
) -> None:
    widths = (layer.tped_intermediate_size, layer.tped_conv_size, layer.tped_dt_size)
    _, mixed, time = projected_states.split(widths, dim=-1)
    mixed = functional.silu(recurrent.convolve(mixed, *taps, *_state(layer, 0)))
    value, key, query = layer.split_hidden_states_B_C_fn(mixed)
    value = value.unflatten(1, (-1, layer.head_dim))
    key, query = (each.unflatten(1, (-1, layer.ssm_state_size)) for each in (key, query))
    time = functional.softplus(time + time_bias)
    result = recurrent.recur(
        query, key, value, (time * rates).exp(), time, False, *_state(layer, 1)
    )
    output.copy_((result + value * layer.D[:, None]).flatten(1))


def _bind_delta_net(layer: Any) -> None:
    # An RMS norm with these weights gives a key length 1, and a query the usual scale as well.
    size = layer.head_k_dim
    lengths = [torch.full((size,), each, dtype=torch.float32) for each in (1 / size, size**-0.5)]
    constants = (-layer.A_log.detach().float().exp(), layer.dt_bias.detach().float(), lengths)
    layer._forward_method = partial(_delta_net, layer, _Taps.of(layer.conv1d), *constants)


def _delta_net(
    layer: Any,
    taps: _Taps,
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
    mixed = functional.silu(recurrent.convolve(mixed, *taps, *_state(layer, 0)))
    *pair, value = mixed.split((keys, keys, values), dim=-1)
    query, key = (
        norm.rms_norm(x.unflatten(1, (-1, len(length))), length, _L2_EPSILON / len(length))
        for x, length in zip(pair, lengths, strict=True)
    )
    value = value.unflatten(1, (-1, layer.head_v_dim))
    decay = (functional.softplus(time + time_bias) * rates).exp()
    gain = gain.float().sigmoid()
    result = recurrent.recur(query, key, value, decay, gain, True, *_state(layer, 1))
    return layer.out_proj(layer.norm(result, gate.reshape(result.shape)).flatten(1))[0]


def _bind_short_convolution(layer: Any) -> None:
    layer.forward = partial(_short_convolution, layer, _Taps.of(layer.conv))


def _short_convolution(
    layer: Any, taps: _Taps, hidden_states: torch.Tensor, output: torch.Tensor
) -> None:
    before, after, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    output.copy_(
        layer.out_proj(after * recurrent.convolve(before * x, *taps, *_state(layer, 0)))[0]
    )


_BINDERS = {
    "MambaMixer2": _bind_mamba2,
    "QwenGatedDeltaNetAttention": _bind_delta_net,
    "ShortConv": _bind_short_convolution,
}
