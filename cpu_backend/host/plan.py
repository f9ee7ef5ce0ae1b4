"""Where each rank computes and allocates. Plain data."""

from dataclasses import dataclass

from cpu_backend.host.machine import Memory


@dataclass(frozen=True)
class RankPlan:
    """One worker process."""

    cpus: tuple[int, ...]  # one for each compute thread, grouped by node
    helper_cpus: tuple[int, ...]  # where its other threads may run
    memory_nodes: tuple[int, ...]
    memory: Memory | None  # its share; `available` is the budget for weights and KV cache
    env: dict[str, str]


@dataclass(frozen=True)
class Plan:
    """All ranks of one machine. Where `pin` is false, their CPUs only count their threads."""

    ranks: tuple[RankPlan, ...]
    reserved_cpus: tuple[int, ...]
    pin: bool
    warnings: tuple[str, ...]
