"""A description of one machine, as this process may use it. Plain data."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

Arch = Literal["x86", "arm", "power", "s390x", "riscv", "unknown"]


@dataclass(frozen=True)
class Core:
    """A physical core: its online hardware threads, and its speed relative to the fastest."""

    cpus: tuple[int, ...]
    speed: float = 1.0
    last_cache: int = 0
    """The first CPU of those that share its L3."""


@dataclass(frozen=True)
class Memory:
    """A pool of memory, in bytes. Reclaimable page cache counts as available."""

    total: int
    available: int


@dataclass(frozen=True)
class Node:
    """A NUMA node. `memory` is None where the kernel reports no size."""

    id: int
    cpus: tuple[int, ...]
    memory: Memory | None
    distances: dict[int, int] = field(default_factory=dict)

    @property
    def has_memory(self) -> bool:
        return self.memory is None or self.memory.total > 0

    def distance(self, other: int) -> int:
        """The firmware's figure, or the conventional local and remote ones without it."""
        return self.distances.get(other, 10 if other == self.id else 20)


@dataclass(frozen=True)
class Policy:
    """An inherited memory policy that puts pages on these nodes, whichever thread touches them."""

    kind: Literal["interleave", "preferred"]
    nodes: frozenset[int]


@dataclass(frozen=True)
class Machine:
    """`cores` and `nodes` cover all that is online; the rest says what this process may use."""

    arch: Arch
    features: frozenset[str]
    cores: tuple[Core, ...]
    nodes: tuple[Node, ...]
    allowed_cpus: frozenset[int]
    allowed_nodes: frozenset[int]
    memory: Memory | None = None
    cgroup_memory: Memory | None = None
    cpu_quota: float | None = None
    policy: Policy | None = None
    cpu_name: str = ""

    @property
    def cpus(self) -> tuple[int, ...]:
        return tuple(sorted(cpu for core in self.cores for cpu in core.cpus))

    def cores_with(self, cpus: Iterable[int]) -> list[Core]:
        wanted = frozenset(cpus)
        return [core for core in self.cores if not wanted.isdisjoint(core.cpus)]

    def nodes_of(self, cpu: int) -> tuple[Node, ...]:
        """The nodes that list a CPU. One that no node lists is equally near to all with CPUs."""
        listed = tuple(node for node in self.nodes if cpu in node.cpus)
        return listed or tuple(node for node in self.nodes if node.cpus) or self.nodes
