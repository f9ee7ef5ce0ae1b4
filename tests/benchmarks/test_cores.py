"""The model behind the projections, on phases whose limit is plain."""

import pytest

from benchmarks.cores.projection import L3_BYTES_PER_SECOND, MIB, Server, seconds
from cpu_backend.kernels.team import Phase

SERVER = Server(cores=10, bytes_per_second=1e9, l2_bytes=MIB, l3_bytes=100 * MIB, barrier_seconds=1)
L3_RATE = 10 * L3_BYTES_PER_SECOND


@pytest.mark.parametrize(
    ("longest", "first", "repeated", "activations", "expected"),
    [
        (3e9, MIB, 0, 0, 3),
        (0, 2e9, 0, 0, 2),
        (0, 0, 0, 4 * L3_RATE, 4),
        (0, 1e6, L3_RATE, 0, 0.001),  # The weights stay in L2.
        (0, 20e6, L3_RATE, 0, 1),  # And these in L3.
        (0, 1e9, 4e9, 0, 5),
    ],
)
def test_a_phase_takes_its_slowest_part_and_a_barrier(
    longest, first, repeated, activations, expected
):
    phase = Phase("matmul", 0, 0, longest, first, repeated, activations)
    assert seconds([phase], SERVER) == pytest.approx(expected + 1)
