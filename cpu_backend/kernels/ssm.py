"""Layers that carry a state from token to token, kept in the blocks of a paged cache.

`states` is [blocks, values], and its layout is private to each kernel. A step reads the block of
the token before it, and writes that of its last token. The batch is described as for attention.
The states after drafts go to `draft_states`: see csrc/kernels/states.h.
"""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride


@torch_op("convolve", mutates=("states", "draft_states"))
def convolve(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    states: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    block_size: int,
    draft_states: torch.Tensor | None,
    draft_rows: torch.Tensor | None,
) -> torch.Tensor:
    """Convolves x [tokens, channels] causally with a float32 weight [taps, channels]."""
    out = x.new_empty(x.shape)
    inputs = (with_unit_stride(x), weight, bias)
    tensors = (out, states, block_table, query_starts, seq_lens, draft_states, draft_rows, *inputs)
    native.launch(Op("convolution", tensors, (block_size,)))
    return out


@torch_op("recur", mutates=("states", "draft_states"))
def recur(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    decay: torch.Tensor,
    gain: torch.Tensor,
    delta_rule: bool,
    states: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    block_size: int,
    draft_states: torch.Tensor | None,
    draft_rows: torch.Tensor | None,
) -> torch.Tensor:
    """For each token and head: S = decay * S + outer(key, gain * value), and out = query @ S.

    The delta rule first takes key @ (decay * S) off the value. `query` and `key` are [tokens,
    groups, size], `value` is [tokens, heads, size], and the other two are float32 [tokens, heads].
    """
    out = value.new_empty(value.shape)
    inputs = (*map(with_unit_stride, (query, key, value)), decay, gain)
    tensors = (out, states, block_table, query_starts, seq_lens, draft_states, draft_rows, *inputs)
    native.launch(Op("recurrence", tensors, (block_size, delta_rule)))
    return out


@torch_op("selective_scan", mutates=("states", "draft_states"))
def selective_scan(
    x: torch.Tensor,
    time: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    rates: torch.Tensor,
    states: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    block_size: int,
    draft_states: torch.Tensor | None,
    draft_rows: torch.Tensor | None,
) -> torch.Tensor:
    """For each token and channel: h = exp(time * rates) * h + time * x * key, and out = query @ h.

    `x` and `time` are [tokens, channels], `query` and `key` are [tokens, size], and `rates` is
    float32 [size, channels].
    """
    out = x.new_empty(x.shape)
    inputs = (*map(with_unit_stride, (x, time, query, key)), rates)
    tensors = (out, states, block_table, query_starts, seq_lens, draft_states, draft_rows, *inputs)
    native.launch(Op("selective_scan", tensors, (block_size,)))
    return out
