"""Collectives through a segment. Each rank is a thread here, and the first has the team."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cpu_backend.kernels import collectives, native, pages
from tests.kernels.support import dtypes, examples, padded, seeds

pytestmark = pytest.mark.usefixtures("variant")


def on_ranks(ranks, work):
    memory = pages.fresh(collectives.segment_bytes(ranks))
    first, *others = (collectives.Segment(memory, rank, ranks) for rank in range(ranks))
    with ThreadPoolExecutor(ranks, initializer=native.do_without_team) as pool:
        results = pool.map(work, others)
        try:
            return [work(first), *results]
        finally:
            first.abandon()


@examples(25)
@given(
    ranks=st.integers(2, 4),
    rows=st.integers(1, 3),
    width=st.integers(1, 50) | st.just(50_001),
    dim=st.sampled_from([0, -1]),
    dtype=dtypes,
    seed=seeds,
)
def test_every_rank_gets_the_same_bits(ranks, rows, width, dim, dtype, seed):
    torch.manual_seed(seed)
    inputs = [padded((rows * ranks, width * ranks), dtype) for _ in range(ranks)]
    total = sum(x.float() for x in inputs).to(dtype)

    def work(segment):
        x = inputs[segment.rank]
        reduced = collectives.all_reduce(x, *segment)
        gathered = collectives.all_gather(x, dim, *segment)
        return reduced, gathered, collectives.reduce_scatter(x, dim, *segment)

    for rank, (reduced, gathered, part) in enumerate(on_ranks(ranks, work)):
        assert torch.equal(reduced, total)
        assert torch.equal(gathered, torch.cat(inputs, dim))
        assert torch.equal(part, total.chunk(ranks, dim)[rank])


def test_messages_arrive_whole_and_in_order():
    messages = [torch.randint(1 << 40, (size,)) for size in (1, 400_001, 7, 65_536)]

    def work(segment):
        received = [torch.empty_like(message) for message in messages]
        for message, place in zip(messages, received, strict=True):
            if segment.rank == 2:
                collectives.send(message, 0, *segment)
            elif segment.rank == 0:
                collectives.receive(place, 2, *segment)
        return received

    assert all(map(torch.equal, on_ranks(3, work)[0], messages))


def test_a_rank_sleeps_while_it_waits_and_wakes_when_the_segment_is_abandoned():
    def work(segment):
        if segment.rank == 0:
            time.sleep(1)
            return segment.abandon()
        began = time.thread_time()
        with pytest.raises(ValueError, match="another rank has failed"):
            collectives.all_reduce(torch.ones(4), *segment)
        return time.thread_time() - began

    assert on_ranks(2, work)[1] < 0.2


def test_a_segment_of_another_group_is_rejected():
    memory = pages.fresh(collectives.segment_bytes(2))
    with pytest.raises(ValueError, match="another number of ranks"):
        collectives.all_reduce(torch.ones(4), memory, 0, 3)
    with pytest.raises(ValueError, match="peer must be another rank"):
        collectives.send(torch.ones(4), 2, memory, 0, 2)
