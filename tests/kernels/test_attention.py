from dataclasses import dataclass, replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import attention
from tests.kernels.support import (
    assert_rounded,
    attention_slack,
    dtypes,
    examples,
    padded,
    seeds,
    threads,
)

pytestmark = pytest.mark.usefixtures("variant")


@dataclass
class Batch:
    query: torch.Tensor
    cache: torch.Tensor
    table: torch.Tensor
    starts: torch.Tensor
    lengths: torch.Tensor
    history: list

    def attend(self, **options):
        out = torch.full_like(self.query, torch.nan).contiguous()
        tensors = (self.query, self.cache, self.table, self.starts, self.lengths)
        attention.paged_attention(out, *tensors, self.query.shape[2] ** -0.5, **options)
        return out


def make_batch(requests, kv_heads=2, group=3, size=16, block=32, dtype=torch.float32, window=0):
    """Requests are (past, new) token counts. Every slot that no query may see holds NaN."""
    width = max([(past + new) // block + 1 for past, new in requests], default=1)
    table = torch.randperm((len(requests) + 1) * width).view(-1, width).int()
    cache = torch.full((table.numel(), kv_heads, block, 2 * size), torch.nan, dtype=dtype)
    history = []
    for blocks, (past, new) in zip(table, requests, strict=False):
        key, value = (padded((past + new, kv_heads, size), dtype) for _ in range(2))
        positions = torch.arange(past + new)
        slots = blocks[positions // block].long() * block + positions % block
        unseen = max(0, past - window + 1) if window else 0
        slots[:unseen] = -1
        attention.write_kv(key, value, cache, slots)
        blocks[: unseen // block] = -7
        blocks[(past + new + block - 1) // block :] = 1 << 30
        history.append((key, value))
    starts = list(accumulate((new for _, new in requests), initial=0))
    query = padded((starts[-1], kv_heads * group, size), dtype).mul_(2)
    lengths = [past + new for past, new in requests]
    stale = [[*starts, -5], [*lengths, 1 << 30]]
    return Batch(query, cache, table, *(torch.tensor(x, dtype=torch.int32) for x in stale), history)


def reference(batch, window=0, soft_cap=0.0, alibi=None, sinks=None):
    out = torch.empty(batch.query.shape, dtype=torch.float64)
    heads, size = batch.query.shape[1:]
    for i, pair in enumerate(batch.history):
        rows = slice(batch.starts[i], batch.starts[i + 1])
        query = batch.query[rows].double()
        key, value = (x.double().repeat_interleave(heads // x.shape[1], 1) for x in pair)
        scores = torch.einsum("qhd,khd->hqk", query, key) * size**-0.5
        if soft_cap:
            scores = soft_cap * torch.tanh(scores / soft_cap)
        behind = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
        if alibi is not None:
            scores -= alibi[:, None, None] * behind
        scores.masked_fill_((behind < 0) | (behind >= (window or len(key))), -torch.inf)
        sink = torch.full((heads,), -torch.inf) if sinks is None else sinks
        scores = torch.cat([scores, sink.double()[:, None, None].expand(-1, len(query), 1)], 2)
        out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., :-1], value)
    return out


past = st.integers(0, 140) | st.sampled_from([511, 512, 1300])
new = st.just(1) | st.integers(0, 70)


@examples(120)
@given(
    requests=st.lists(st.tuples(past, new), max_size=4),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 4, 7]),
    size=st.integers(1, 80) | st.sampled_from([64, 128, 511, 512]),
    block=st.sampled_from([32, 64, 96, 128]),
    dtype=dtypes,
    window=st.sampled_from([0, 0, 1, 5, 33, 100, 700]),
    extras=st.sets(st.sampled_from(["soft_cap", "alibi", "sinks"])),
    seed=seeds,
)
def test_matches_pytorch(requests, kv_heads, group, size, block, dtype, window, extras, seed):
    torch.manual_seed(seed)
    batch = make_batch(requests, kv_heads, group, size, block, dtype, window)
    heads = kv_heads * group
    offered = {"soft_cap": 3.0, "alibi": torch.rand(heads), "sinks": 3 * torch.randn(heads)}
    options = {"window": window, **{name: offered[name] for name in extras}}
    assert_rounded(batch.attend(**options), reference(batch, **options), attention_slack(dtype))


@pytest.mark.parametrize(("past", "group"), [(20_000, 2), (1100, 71)])
def test_more_keys_or_heads_than_fit_one_round(past, group):
    batch = make_batch([(past, 1), (3, 2)], kv_heads=1, group=group)
    assert_rounded(batch.attend(), reference(batch), slack=2e-5)


def test_results_do_not_depend_on_threads():
    batch = make_batch([(2000, 1), (0, 130), (700, 1), (40, 3)])
    expected = batch.attend()
    for nodes in ([0], [0] * 5, [0] * 17 + [1] * 16):
        with threads(nodes):
            assert torch.equal(batch.attend(), expected)


def test_bad_arguments_raise():
    batch = make_batch([(40, 2), (3, 1)])

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32)

    for message, change in [
        ("block index", {"table": torch.full_like(batch.table, len(batch.cache))}),
        ("block index", {"table": torch.full_like(batch.table, -1)}),
        ("longer than its block table", {"lengths": ints(9999, 4)}),
        ("shorter than its query", {"lengths": ints(1, 4)}),
        ("must rise", {"starts": ints(0, 2)}),
        ("must rise", {"starts": ints(0, 2, 9)}),
        ("must rise", {"starts": ints(1, 2, 3)}),
        ("must rise", {"table": batch.table[:1]}),
        ("block_table must be int32", {"table": batch.table.long()}),
        ("stride 1", {"table": batch.table.T.contiguous().T}),
        ("multiple of 32", {"cache": batch.cache[:, :, :16].contiguous()}),
        ("key size \\+ value size", {"cache": batch.cache[..., :30]}),
        ("page of the cache", {"cache": batch.cache.transpose(2, 3)}),
        ("must divide", {"query": batch.query[:, :5]}),
    ]:
        with pytest.raises(ValueError, match=message):
            replace(batch, **change).attend()
    key = torch.randn(1, 2, 16)
    with pytest.raises(ValueError, match="slot lies outside"):
        attention.write_kv(key, key, batch.cache, torch.tensor([len(batch.cache) * 32]))
