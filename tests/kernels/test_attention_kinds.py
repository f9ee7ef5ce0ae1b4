"""Attention that is not a plain decoder's, against PyTorch's own."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import attention
from tests.kernels.support import assert_rounded, attention_slack, dtypes, examples, padded, seeds

pytestmark = pytest.mark.usefixtures("variant")


def reference(query, key, value, mask):
    heads_first = (x.double().transpose(0, 1) for x in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, mask, scale=0.3, enable_gqa=True).transpose(0, 1)


@examples(60)
@given(
    lengths=st.lists(st.integers(0, 70) | st.just(600), max_size=3),
    group=st.integers(1, 3),
    size=st.integers(1, 80),
    window=st.sampled_from([0, 0, 1, 9, 40]),
    dtype=dtypes,
    seed=seeds,
)
def test_encoder(lengths, group, size, window, dtype, seed):
    torch.manual_seed(seed)
    tokens = sum(lengths)
    query, key, value = (padded((tokens, heads, size), dtype) for heads in (2 * group, 2, 2))
    starts = torch.tensor([*accumulate(lengths, initial=0), -5]).int()
    out = torch.empty(query.shape, dtype=dtype)
    attention.encoder_attention(out, query, key, value, starts, 0.3, window)

    owners = torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long))
    apart = (torch.arange(tokens)[:, None] - torch.arange(tokens)).abs()
    mask = (owners[:, None] == owners) & (apart < (window or tokens))
    assert_rounded(out, reference(query, key, value, mask), slack=2e-5)


@examples(40)
@given(
    lengths=st.lists(st.integers(1, 90), min_size=1, max_size=3),
    terms=st.sets(st.sampled_from(["alibi", "by_query", "by_key"]), min_size=1),
    reach=st.sampled_from([0, 5, 100]),
    seed=seeds,
)
def test_encoder_with_relative_positions(lengths, terms, reach, seed):
    torch.manual_seed(seed)
    tokens = sum(lengths)
    query, key, value = (torch.randn(tokens, heads, 24) for heads in (4, 2, 2))
    buckets = torch.randint(7, (2 * reach + 1,)).int()
    given = {"alibi": torch.rand(4), "by_query": torch.randn(tokens, 4, 7)}
    given = {name: given.get(name, torch.randn(tokens, 4, 7)) for name in sorted(terms)}
    starts, out = torch.tensor([*accumulate(lengths, initial=0)]).int(), torch.empty_like(query)
    attention.encoder_attention(out, query, key, value, starts, 0.3, buckets=buckets, **given)

    rows, columns = torch.meshgrid(torch.arange(tokens), torch.arange(tokens), indexing="ij")
    bucket = buckets[(columns - rows).clamp(-reach, reach) + reach]
    bias = -given.get("alibi", torch.zeros(4)).double() * (columns - rows).abs()[..., None]
    for name, index in (("by_query", rows), ("by_key", columns)):
        if name in given:
            bias += 0.3 * given[name][index, :, bucket]
    owners = torch.repeat_interleave(torch.tensor(lengths))
    bias[owners[:, None] != owners] = -torch.inf
    assert_rounded(out, reference(query, key, value, bias.permute(2, 0, 1)), slack=2e-5)


def test_a_bucket_outside_its_table_raises():
    x, starts, buckets = torch.ones(3, 1, 8), torch.tensor([0, 3]).int(), torch.tensor([8]).int()
    with pytest.raises(ValueError, match="outside its table"):
        attention.encoder_attention(x.clone(), x, x, x, starts, 1.0, buckets=buckets, by_key=x)


@examples(100)
@given(
    kind=st.sampled_from(["latent", "narrow values", "cross", "ahead", "chunks"]),
    keys=st.integers(1, 100) | st.just(700),
    queries=st.just(1) | st.integers(1, 40),
    size=st.integers(2, 80) | st.just(576),
    dtype=dtypes,
    seed=seeds,
)
def test_paged(kind, keys, queries, size, dtype, seed):
    torch.manual_seed(seed)
    queries = queries if kind == "cross" else min(queries, keys)
    value_size = size * 8 // 9 if kind in ("latent", "narrow values") else size
    query, key = padded((queries, 4, size), dtype), padded((keys, 1, size), dtype) / size**0.5
    value = key[..., :value_size] if kind == "latent" else padded((keys, 1, value_size), dtype)
    table = torch.randperm(keys // 32 + 1).int()
    width = size + value_size * (kind != "latent")
    cache = torch.full((len(table), 1, 32, width), torch.nan, dtype=dtype)
    places = torch.arange(keys)
    slots = table[places // 32].long() * 32 + places % 32
    attention.write_kv(key, None if kind == "latent" else value, cache, slots)

    own = torch.arange(keys - queries, keys)
    ahead = (torch.rand(queries) * (keys - own)).int() * (kind == "ahead")
    out = torch.empty((queries, 4, value_size), dtype=dtype)
    paging = (table[None], torch.tensor([0, queries]).int(), torch.tensor([keys]).int())
    options = {"ahead": ahead} if kind == "ahead" else {"cross": kind == "cross"}
    chunk = (27, 600)[seed % 2] * (kind == "chunks")
    attention.paged_attention(out, query, cache, *paging, 0.3, chunk=chunk, **options)
    mask = None if kind == "cross" else places <= (own + ahead)[:, None]
    if chunk:
        mask &= places // chunk == own[:, None] // chunk
    assert_rounded(out, reference(query, key, value, mask), attention_slack(dtype))


@pytest.mark.parametrize("starts", [[0, 2], [1, 3], [0, 4], [0, 2, 1, 3]])
def test_bad_starts_raise(starts):
    x = torch.ones(3, 1, 8)
    with pytest.raises(ValueError, match="must rise"):
        attention.encoder_attention(x.clone(), x, x, x, torch.tensor(starts).int(), 1.0)
