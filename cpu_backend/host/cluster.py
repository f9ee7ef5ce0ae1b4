"""Divides ranks among the machines of a cluster. Decides, and touches nothing."""

from collections.abc import Sequence

from cpu_backend.errors import Refusal


def spread(free_cpus: Sequence[int], ranks: int) -> tuple[list[int], int]:
    """How many ranks each machine gets, and the CPUs of every rank.

    Ranks wait for the slowest, so they all get the same: the most that fits. Earlier machines are
    filled first.
    """
    if sum(free_cpus) < ranks:
        raise Refusal(
            f"{ranks} ranks need a CPU each, but the cluster has {sum(free_cpus)} free. Add "
            "nodes, or lower the tensor or pipeline-parallel size."
        )
    cpus = next(
        each
        for each in range(max(free_cpus), 0, -1)
        if sum(free // each for free in free_cpus) >= ranks
    )
    counts: list[int] = []
    for free in free_cpus:
        counts.append(min(free // cpus, ranks - sum(counts)))
    return counts, cpus
