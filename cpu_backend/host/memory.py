"""Which nodes a rank allocates from, and how much of them is its own."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

from cpu_backend.host.machine import Machine, Memory
from cpu_backend.host.shares import fill


def nearest_memory(machine: Machine, cpus: Iterable[int], usable: frozenset[int]) -> frozenset[int]:
    """The usable nodes that list these CPUs or, for a CPU that has none, the nearest ones."""
    found: set[int] = set()
    has_cpus = {node.id: bool(node.cpus) for node in machine.nodes}
    homes = {tuple(n.id for n in nodes): nodes for nodes in map(machine.nodes_of, cpus)}
    for ids, nodes in homes.items():
        cost = {n: (min(home.distance(n) for home in nodes), not has_cpus[n]) for n in usable}
        least = min(cost.values())
        found |= usable.intersection(ids) or {n for n in usable if cost[n] == least}
    return frozenset(found)


def spill(
    machine: Machine, homes: Sequence[frozenset[int]], usable: frozenset[int], need: int
) -> list[frozenset[int]]:
    """Add nodes to ranks short of `need`: unused first, then those with CPUs, then the nearest."""
    nodes = list(homes)
    by_id = {node.id: node for node in machine.nodes}

    def cost(rank: int, node: int) -> tuple[int, bool, int, int]:
        users = sum(node in others for others in nodes)
        return users, not by_id[node].cpus, min(by_id[h].distance(node) for h in homes[rank]), node

    while True:
        shares = _node_shares(machine, nodes, lambda memory: memory.available)
        short = [
            r for r, n in enumerate(shares) if n is not None and n < need and usable - nodes[r]
        ]
        if not short:
            return nodes
        rank = short[0]
        nodes[rank] |= {min((cost(rank, node), node) for node in usable - nodes[rank])[1]}


def share_memory(
    machine: Machine, nodes: Sequence[frozenset[int]], ceiling: int | None
) -> list[Memory | None]:
    """Each rank's part of its nodes, within the cgroup's limit, the machine's and `ceiling`."""
    pools = [pool for pool in (machine.memory, machine.cgroup_memory) if pool is not None]
    if ceiling is not None:
        pools.append(Memory(ceiling, ceiling))

    def parts(size: Callable[[Memory], int]) -> Sequence[int | None]:
        shares = _node_shares(machine, nodes, size)
        if not pools:
            return shares
        limit = min(map(size, pools))
        return fill(limit, [limit if share is None else share for share in shares])

    totals, budgets = parts(lambda pool: pool.total), parts(lambda pool: pool.available)
    return [
        None if total is None or budget is None else Memory(total, min(budget, total))
        for total, budget in zip(totals, budgets, strict=True)
    ]


def _node_shares(
    machine: Machine, nodes: Sequence[frozenset[int]], size: Callable[[Memory], int]
) -> list[int | None]:
    """A rank with n nodes claims 1/n of each. A node of unknown size counts as an average one."""
    claims: defaultdict[int, Fraction] = defaultdict(Fraction)
    for own in nodes:
        for node_id in own:
            claims[node_id] += Fraction(1, len(own))
    count = sum(node.has_memory for node in machine.nodes)
    sizes = {}
    for node in machine.nodes:
        if node.memory is not None and count:
            sizes[node.id] = size(node.memory)
        elif machine.memory is not None:
            sizes[node.id] = size(machine.memory) // (count or len(machine.nodes))
    return [
        sum(sizes[node] // (claims[node] * len(own)) for node in own)
        if own <= sizes.keys()
        else None
        for own in nodes
    ]
