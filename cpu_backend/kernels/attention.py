"""Attention over a paged KV cache, and without one.

The cache is [blocks, KV heads, block size, key size + value size]. What lies inside the page of one
block and head is private to the kernels (csrc/kernels/kv_cache.h). A latent cache is only as wide
as its keys, and a value is the start of its key. A cache of bytes is SCALE_BYTES wider, and
its `code` is one of CODES.
"""

import torch

from cpu_backend.kernels import native
from cpu_backend.kernels.native import Op
from cpu_backend.kernels.registration import torch_op, with_unit_stride

BLOCK_MULTIPLE = 32
MAX_HEAD_SIZE = 576
SCALE_BYTES = 4
CODES = {"e4m3": 0, "e5m2": 1, "int8": 2}


@torch_op("write_kv", mutates=("cache",))
def write_kv(
    key: torch.Tensor,
    value: torch.Tensor | None,
    cache: torch.Tensor,
    slots: torch.Tensor,
    code: int = 0,
) -> None:
    """Stores key and value [tokens, KV heads, head size]. A negative slot skips its token."""
    value = None if value is None else with_unit_stride(value)
    native.launch(Op("write_kv", (with_unit_stride(key), value, slots, cache), (code,)))


@torch_op("paged_attention", mutates=("out",))
def paged_attention(
    out: torch.Tensor,
    query: torch.Tensor,
    cache: torch.Tensor,
    block_table: torch.Tensor,
    query_starts: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    ahead: torch.Tensor | None = None,
    cross: bool = False,
    code: int = 0,
    chunk: int = 0,
) -> None:
    """Attends from query [tokens, heads, head size], whose own keys are already in the cache.

    Requests are read until `query_starts` reaches the token count, so the batch's tensors may be
    longer than the batch. A token sees `window` keys, its own included, or all if that is 0.
    `alibi` and `sinks` are float32, one for each head. The int32 `ahead` lets each token see so
    many later ones of this step. With `cross`, the keys are another sequence's, and all are seen.
    With `chunk`, a sequence is cut into parts of that size, and a token sees only its own.
    """
    tensors = (out, with_unit_stride(query), cache, block_table, query_starts, seq_lens)
    ints = (window, cross, code, chunk)
    native.launch(Op("attention", (*tensors, alibi, sinks, ahead), ints, (scale, soft_cap)))


@torch_op("encoder_attention", mutates=("out",))
def encoder_attention(
    out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    starts: torch.Tensor,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi: torch.Tensor | None = None,
    buckets: torch.Tensor | None = None,
    by_query: torch.Tensor | None = None,
    by_key: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    """Attends in both directions within each of the sequences that the int32 `starts` delimits.

    A token sees `window` keys to each side, its own included, or all if that is 0.

    Relative positions: the int32 `buckets` is indexed from its middle by the key's position less
    the query's, and its ends serve all greater distances. `by_query` and `by_key` are float32
    [tokens, heads, buckets]. A product of query and key gains the bucket's entry in each, before
    it is scaled.
    """
    tensors = (out, *map(with_unit_stride, (query, key, value)), starts)
    biases = (alibi, buckets, by_query, by_key, sinks)
    native.launch(Op("encoder_attention", (*tensors, *biases), (window,), (scale, soft_cap)))
