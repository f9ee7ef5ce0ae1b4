"""Ranks over the machines of a cluster, and a rank's cores between compute and communication."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cpu_backend.errors import Refusal
from cpu_backend.host.cluster import spread
from cpu_backend.host.placement import divide_for_overlap, place
from cpu_backend.host.settings import read_settings
from tests.host import machines


@pytest.mark.parametrize(
    ("free", "ranks", "counts", "cpus"),
    [
        ([48, 48], 2, [1, 1], 48),
        ([96], 2, [2], 48),
        ([64, 8], 2, [2, 0], 32),
        ([0, 3], 2, [0, 2], 1),
    ],
)
def test_spread(free, ranks, counts, cpus):
    assert spread(free, ranks) == (counts, cpus)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=6), st.integers(1, 16))
def test_every_rank_gets_the_most_that_fits(free, ranks):
    if sum(free) < ranks:
        with pytest.raises(Refusal, match=f"has {sum(free)} free"):
            spread(free, ranks)
        return
    counts, cpus = spread(free, ranks)
    assert sum(counts) == ranks
    assert all(count * cpus <= each for count, each in zip(counts, free, strict=True))
    assert sum(each // (cpus + 1) for each in free) < ranks


def test_overlap_gives_a_ranks_last_cores_to_communication():
    cache_request = read_settings({"CPU_BACKEND_OVERLAP_CORES": "2"})
    for rank in place(machines.machine(nodes=2), 2, cache_request).ranks:
        divided = divide_for_overlap(rank, cache_request.overlap_cores)
        assert len(divided.helper_cpus) == 2
        assert (*divided.cpus, *divided.helper_cpus) == rank.cpus
        assert divide_for_overlap(rank, 0) == rank
        with pytest.raises(Refusal, match="leaves no core to compute on"):
            divide_for_overlap(rank, len(rank.cpus))


@pytest.mark.parametrize(("value", "threads"), [("1", None), ("3", 3)])
def test_only_torchruns_own_thread_count_is_ignored(value, threads):
    launched = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": value}
    assert read_settings(launched).threads == threads
