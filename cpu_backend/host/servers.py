"""The server processes that a launcher starts, with their CPUs, nodes and environments."""

from dataclasses import dataclass, replace

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host.choices import chosen_nodes
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Machine
from cpu_backend.host.openmp import thread_environment
from cpu_backend.host.placement import place
from cpu_backend.host.plan import RankPlan
from cpu_backend.host.settings import Settings


@dataclass(frozen=True)
class Server:
    """One `vllm serve`. Its workers plan again inside these bounds, and pin themselves."""

    cpus: frozenset[int]
    memory_nodes: frozenset[int]
    env: dict[str, str]


def one_server(machine: Machine, ranks: int, settings: Settings) -> Server:
    plans = place(machine, ranks, settings).ranks
    # One environment reaches all ranks, so it holds only what they agree on.
    env = {k: v for k, v in plans[0].env.items() if all(rank.env[k] == v for rank in plans)}
    nodes = {node for rank in plans for node in rank.memory_nodes}
    nodes |= machine.allowed_nodes.intersection(chosen_nodes(machine, settings))
    # Several ranks, or lists of CPUs, come to the same plan only from the same allowed set.
    alone = ranks == 1 and settings.cpu_lists is None
    cpus = _whole_nodes(machine, plans[0]) if alone else machine.allowed_cpus
    return Server(cpus, frozenset(nodes), env)


def server_per_node(machine: Machine, ranks: int, settings: Settings) -> list[Server]:
    """A replica of `ranks` ranks on each node that has usable CPUs, as far as the quota goes."""
    if settings.cpu_lists is not None:
        raise Refusal(
            f"{names.THREADS_BIND} names CPUs, but --per-node gives each replica those of its "
            f"node. Unset it, and choose nodes with {names.MEMORY_NODES} if need be."
        )
    everything = replace(settings, threads=None, thread_limit=None, reserved_cpus=0)
    cpus = place(replace(machine, cpu_quota=None), 1, everything).ranks[0].cpus
    count = len({machine.nodes_of(cpu)[0].id for cpu in cpus})
    if machine.cpu_quota is not None:
        count = max(min(count, int(machine.cpu_quota) // ranks), 1)
    if count == 1:
        return [one_server(machine, ranks, settings)]
    plans = place(machine, count, settings).ranks
    return [_replica(machine, plan, ranks, settings) for plan in plans]


def _replica(machine: Machine, plan: RankPlan, ranks: int, settings: Settings) -> Server:
    env = thread_environment(max(len(plan.cpus) // ranks, 1), settings)
    env[names.MEMORY_NODES] = ",".join(map(str, plan.memory_nodes))
    env[names.RESERVED_CPUS] = "0"  # already taken off the thread count
    if plan.memory is not None:
        # Each replica sees the whole of a shared limit, and would take its half of that.
        env[names.REPLICA_MEMORY] = f"{max(plan.memory.available // 2**20, 1)}MiB"
    cpus = _whole_nodes(machine, plan)
    if len(cpus) < ranks:
        raise Refusal(
            f"A replica of {ranks} ranks needs as many CPUs, but one node has only "
            f"{format_ids(cpus)}. Lower the parallel size, or drop --per-node."
        )
    return Server(cpus, frozenset(plan.memory_nodes), env)


def _whole_nodes(machine: Machine, plan: RankPlan) -> frozenset[int]:
    """Every allowed CPU on the nodes of a rank's threads: the API server runs there too."""
    homes = {machine.nodes_of(cpu)[0].id for cpu in plan.cpus}
    return frozenset(cpu for cpu in machine.allowed_cpus if machine.nodes_of(cpu)[0].id in homes)
