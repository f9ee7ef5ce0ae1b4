"""The all-reduce between hosts, with a thread for each rank."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

from cpu_backend.plugin.distributed import all_reduce

SHAPES = [(), (0, 8), (1, 2048), (37, 2053)]  # The last takes two rounds, in uneven parts.


@pytest.mark.parametrize("ranks", [2, 3, 5])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64])
def test_all_ranks_get_the_sum_in_their_order_rounded_once(monkeypatch, ranks, dtype):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    scale, wide = (1, torch.float32) if dtype.is_floating_point else (2**40, dtype)
    terms = [(torch.randn(ranks, *shape) * scale).to(dtype) for shape in SHAPES]
    store = dist.HashStore()

    def be_a_rank(rank):
        group = dist.ProcessGroupGloo(store, rank, ranks)
        sums = [all_reduce.in_place(each[rank].clone(), group) for each in terms]
        group.barrier().wait()
        return sums

    with ThreadPoolExecutor(ranks) as threads:
        results = list(threads.map(be_a_rank, range(ranks)))
    for each, *sums in zip(terms, *results, strict=True):
        wanted = torch.as_tensor(np.add.accumulate(each.to(wide).numpy())[-1]).to(dtype)
        assert all(torch.equal(total, wanted) for total in sums)
