"""What the kernel tests share: variants, teams, and seeded data."""

import mmap
import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from cpu_backend.kernels import library, team

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
dtypes = st.sampled_from(FLOATS)
seeds = st.integers(0, 2**31)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@pytest.fixture(params=library.usable_variants())
def variant(request):
    library.variant.cache_clear()
    with mock.patch.dict(os.environ, CPU_BACKEND_ISA=request.param):
        assert library.variant() == request.param, "it failed its self-check"
        yield request.param
    library.variant.cache_clear()


@contextmanager
def threads(nodes, virtual=False):
    team.configure(nodes, virtual=virtual)
    try:
        yield
    finally:
        team.configure([0] * torch.get_num_threads())


def committed(memory):
    """For each page of a contiguous tensor, whether it is in memory."""
    with open("/proc/self/pagemap", "rb", buffering=0) as table:
        table.seek(memory.data_ptr() // mmap.PAGESIZE * 8)
        entries = bytearray(table.read(memory.nbytes // mmap.PAGESIZE * 8))
    return torch.frombuffer(entries, dtype=torch.int64) < 0


def padded(shape, dtype, pad=3):
    """Random values in a view whose rows are apart, with NaN between them."""
    whole = torch.full((*shape[:-1], shape[-1] + pad), torch.nan, dtype=dtype)
    return whole[..., : shape[-1]].copy_(torch.randn(shape))


def attention_slack(dtype):
    """One variant rounds the weights of a bfloat16 cache to bfloat16. The values are normal."""
    return 2**-7 if (dtype, library.variant()) == (torch.bfloat16, "avx512_bf16") else 2e-5


def assert_rounded(actual, exact, slack=2e-6):
    """`actual` is the float64 `exact`, but for one rounding to its dtype and float32 noise."""
    rtol = torch.finfo(actual.dtype).eps / 2 + 2e-6
    torch.testing.assert_close(actual.double(), exact, rtol=rtol, atol=slack, equal_nan=True)
