"""A model that turns the phases of virtual threads into a step's time on a real server.

A phase has three times: its longest thread, at this machine's speed; its bytes from memory; and its
bytes from L3. It takes their 4-norm, since a bus slows its readers before it is full, and then pays
for a barrier. Weights and keys come from memory the first time. A later pass finds them in L2 if a
thread's share fills at most half of it, or else in L3 by the same rule, or else in memory.
Activations come from L3.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from cpu_backend.kernels.team import Phase

MIB = 2**20
# Assumptions, since no such server was measured.
SUSTAINED_SHARE = 0.75  # Of the memory's nominal rate.
L3_BYTES_PER_SECOND = 20e9  # For each core.
PYTHON_SECONDS = 0.3e-3  # For each step.


class Server(NamedTuple):
    cores: int
    bytes_per_second: float
    l2_bytes: int
    l3_bytes: int
    barrier_seconds: float


SERVERS = {
    "EPYC 9554": Server(64, SUSTAINED_SHARE * 461e9, MIB, 256 * MIB, 2e-6),
    "Xeon 8592+": Server(64, SUSTAINED_SHARE * 358e9, 2 * MIB, 320 * MIB, 2e-6),
    "Graviton3": Server(64, SUSTAINED_SHARE * 307e9, MIB, 32 * MIB, 2e-6),
    "EPYC 9965": Server(192, SUSTAINED_SHARE * 576e9, MIB, 384 * MIB, 4e-6),
}


def seconds(phases: Iterable[Phase], server: Server) -> float:
    return sum(_phase_seconds(phase, server) + server.barrier_seconds for phase in phases)


def _phase_seconds(phase: Phase, server: Server) -> float:
    from_memory, from_l3 = phase.first_bytes, phase.activation_bytes
    if 2 * phase.first_bytes > server.cores * server.l2_bytes:
        if 2 * phase.first_bytes > server.l3_bytes:
            from_memory += phase.repeated_bytes
        else:
            from_l3 += phase.repeated_bytes
    times = (
        phase.longest_nanoseconds / 1e9,
        from_memory / server.bytes_per_second,
        from_l3 / (server.cores * L3_BYTES_PER_SECOND),
    )
    return math.pow(sum(each**4 for each in times), 1 / 4)
