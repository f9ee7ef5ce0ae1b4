"""Where each rank computes and allocates. Plain data."""

from dataclasses import dataclass, field

from cpu_backend.host.machine import Memory


@dataclass(frozen=True)
class RankPlan:
    """One worker process."""

    cpus: tuple[int, ...]  # one for each compute thread, grouped by node
    helper_cpus: tuple[int, ...]  # where its other threads may run
    memory_nodes: tuple[int, ...]
    memory: Memory | None  # its share; `available` is the budget for weights and KV cache
    env: dict[str, str]
    # For each of `cpus`, those that its thread moves among. Empty if a thread has one CPU.
    ranges: dict[int, tuple[int, ...]] = field(default_factory=dict)

    def cpus_of_thread(self, cpu: int) -> tuple[int, ...]:
        return self.ranges.get(cpu, (cpu,))


@dataclass(frozen=True)
class Plan:
    """All ranks of one machine. Where `pin` is false, their CPUs only count threads by node."""

    ranks: tuple[RankPlan, ...]
    reserved_cpus: tuple[int, ...]
    pin: bool
    warnings: tuple[str, ...]

    @property
    def sets_affinity(self) -> bool:
        return self.pin or bool(self.ranks[0].ranges)
