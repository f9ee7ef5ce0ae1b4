"""Attention over a cache of bytes, against PyTorch's own rounding to 8 bits."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import attention
from tests.kernels.support import assert_rounded, dtypes, examples, seeds
from tests.kernels.test_attention import make_batch, new, past, reference
from tests.kernels.test_attention_kinds import reference as masked

pytestmark = pytest.mark.usefixtures("variant")

TYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8}
# Over an int8 cache, queries and weights are rounded to 16 bits.
SLACK = {"e4m3": 2e-5, "e5m2": 2e-5, "int8": 3e-4}


def rounded(x, dtype):
    largest = 127 if dtype == torch.int8 else torch.finfo(dtype).max
    scale = (x.float().abs().amax(-1, keepdim=True) / largest).bfloat16().float()
    steps = (x.float() / scale).nan_to_num().clamp(-largest, largest)
    return (steps.round() if dtype == torch.int8 else steps).to(dtype).double() * scale


def in_bytes(batch, code):
    """Stale bytes are all ones, which is NaN as a scale and as e5m2."""
    blocks, heads, size, width = batch.cache.shape
    shape = (blocks, heads, size, width + attention.SCALE_BYTES)
    batch.cache = torch.full(shape, 255, dtype=torch.uint8)
    for table, (key, value) in zip(batch.table, batch.history, strict=False):
        positions = torch.arange(len(key))
        slots = table[positions // size].long() * size + positions % size
        attention.write_kv(key, value, batch.cache, slots, attention.CODES[code])
    batch.history = [[rounded(x, TYPES[code]) for x in pair] for pair in batch.history]
    return batch


@examples(40)
@given(
    requests=st.lists(st.tuples(past, new), max_size=3),
    group=st.sampled_from([1, 3, 7]),
    size=st.integers(1, 80) | st.sampled_from([64, 128, 512]),
    block=st.sampled_from([32, 64, 96, 128]),
    dtype=dtypes,
    window=st.sampled_from([0, 0, 33]),
    code=st.sampled_from(list(TYPES)),
    seed=seeds,
)
def test_matches_pytorch(requests, group, size, block, dtype, window, code, seed):
    torch.manual_seed(seed)
    batch = in_bytes(make_batch(requests, 2, group, size, block, dtype, window), code)
    out = batch.attend(window=window, code=attention.CODES[code])
    assert_rounded(out, reference(batch, window), slack=SLACK[code])


@examples(30)
@given(
    keys=st.integers(1, 100) | st.just(700),
    size=st.integers(2, 80) | st.just(576),
    code=st.sampled_from(list(TYPES)),
    seed=seeds,
)
def test_a_latent_cache(keys, size, code, seed):
    torch.manual_seed(seed)
    queries, value_size, number = min(keys, 1 + seed % 5), size * 8 // 9, attention.CODES[code]
    query, key = torch.randn(queries, 4, size), torch.randn(keys, 1, size) / size**0.5
    cache = torch.full((keys // 64 + 1, 1, 64, size + attention.SCALE_BYTES), 255).byte()
    attention.write_kv(key, None, cache, torch.arange(keys), number)
    out = torch.empty(queries, 4, value_size)
    paging = (torch.arange(len(cache))[None], torch.tensor([0, queries]), torch.tensor([keys]))
    attention.paged_attention(out, query, cache, *(x.int() for x in paging), 0.3, code=number)
    kept, mask = rounded(key, TYPES[code]), torch.ones(keys, keys).tril().bool()[-queries:]
    assert_rounded(out, masked(query, kept, kept[..., :value_size], mask), slack=2e-5)


@pytest.mark.parametrize("code", TYPES)
def test_zero_and_huge_values_survive_and_nan_spreads(code):
    batch = make_batch([(5, 1), (5, 1), (5, 1)])
    batch.history[0][0].zero_()
    batch.history[1][1].mul_(1e20)
    batch.history[2][1][2, :, 3] = torch.nan
    out = in_bytes(batch, code).attend(code=attention.CODES[code])
    units = torch.tensor([1, 1e20], dtype=torch.float64).view(2, 1, 1)
    torch.testing.assert_close(
        out[:2] / units, reference(batch)[:2] / units, rtol=1e-3, atol=SLACK[code] / 2
    )
    assert out[2].isnan().all()


def test_an_unknown_code_raises():
    with pytest.raises(ValueError, match="known code"):
        in_bytes(make_batch([(5, 1)]), "int8").attend(code=3)
