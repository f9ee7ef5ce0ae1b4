"""Placement: a pure function of the machine, the number of ranks and the user's settings."""

from collections.abc import Iterator
from dataclasses import replace

from cpu_backend.errors import Refusal
from cpu_backend.host import settings as names
from cpu_backend.host.choices import chosen_cpus, chosen_nodes
from cpu_backend.host.idlist import format_ids
from cpu_backend.host.machine import Core, Machine
from cpu_backend.host.memory import nearest_memory, share_memory, spill
from cpu_backend.host.openmp import thread_environment
from cpu_backend.host.plan import Plan, RankPlan
from cpu_backend.host.settings import Settings
from cpu_backend.host.shares import RESERVE_FROM, Share, divide


def place(machine: Machine, ranks: int, settings: Settings, need: int = 0) -> Plan:
    """Give each rank its CPUs and memory. One that lacks `need` bytes gets farther nodes too.

    CPUs never depend on free memory or on `need`, so ranks that plan apart still agree.
    """
    if ranks < 1:
        raise Refusal(f"There is nothing to place for {ranks} ranks. Ask for 1 or more.")
    visible = chosen_nodes(machine, settings)
    usable = machine.allowed_nodes.intersection(visible) or machine.allowed_nodes
    if lists := chosen_cpus(machine, ranks, settings):
        shares = [Share(cpus, tuple(Core((cpu,)) for cpu in cpus)) for cpus in lists]
    else:
        shares = divide(machine, _cpus_near(machine, visible), ranks, settings, visible)

    homes = [nearest_memory(machine, (c.cpus[0] for c in s.cores), usable) for s in shares]
    if machine.policy and (named := machine.policy.nodes & usable):
        homes = [named] * ranks
    elif ranks == 1 and visible:
        homes = [homes[0] | usable.intersection(visible)]
    nodes = spill(machine, homes, usable, need)
    budgets = share_memory(machine, nodes, settings.replica_memory)
    plans = tuple(
        RankPlan(
            cpus=share.cpus if lists else _in_team_order(machine, share),
            helper_cpus=_helper_cpus(share),
            memory_nodes=tuple(sorted(own)),
            memory=budget,
            env=thread_environment(len(share.cpus), settings),
        )
        for share, own, budget in zip(shares, nodes, budgets, strict=True)
    )
    roams = settings.pin and not lists and _is_one_tenant_of_several(machine)
    if roams:
        plans = tuple(_free_within_nodes(machine, rank) for rank in plans)
    warnings = list(_warnings(machine, shares, settings))
    if far := {n for home, own in zip(homes, nodes, strict=True) for n in own - home}:
        warnings.append(
            f"Local memory is too small, so the slower node(s) {format_ids(far)} are used too. "
            "Quantize the model or lower --max-model-len to stay local."
        )
    return Plan(
        ranks=plans,
        reserved_cpus=tuple(sorted(cpu for share in shares for cpu in share.reserved)),
        pin=settings.pin and not roams,
        warnings=tuple(warnings),
    )


def divide_for_overlap(rank: RankPlan, cores: int) -> RankPlan:
    """The rank while it communicates on its last `cores`, and computes on the others."""
    if cores >= len(rank.cpus):
        raise Refusal(
            f"{names.OVERLAP_CORES}={cores} leaves no core to compute on: a rank has "
            f"{len(rank.cpus)}. Give communication at most {len(rank.cpus) - 1}, or unset it."
        )
    return replace(rank, cpus=rank.cpus[:-cores], helper_cpus=rank.cpus[-cores:]) if cores else rank


def share_with_neighbours(rank: RankPlan, place: int, servers: int) -> RankPlan:
    """One of several busy servers' part of the rank, with its share of the cores of every node."""
    if servers > len(rank.cpus):  # The kernel gives their single threads turns.
        return replace(rank, cpus=rank.cpus[:1], ranges={rank.cpus[0]: rank.cpus})
    return replace(rank, cpus=rank.cpus[place::servers])


def thinned(rank: RankPlan, threads: int) -> RankPlan:
    """The rank with at most so many threads, spread evenly over its nodes and caches."""
    count = min(threads, len(rank.cpus))
    return replace(rank, cpus=tuple(rank.cpus[i * len(rank.cpus) // count] for i in range(count)))


def _is_one_tenant_of_several(machine: Machine) -> bool:
    """Whether the quota leaves room for another container like this, which would plan alike."""
    cores = len(machine.cores_with(machine.allowed_cpus))
    return machine.cpu_quota is not None and 2 * max(int(machine.cpu_quota), 1) <= cores


def _free_within_nodes(machine: Machine, rank: RankPlan) -> RankPlan:
    home = {cpu: machine.nodes_of(cpu)[0].id for cpu in sorted(machine.allowed_cpus)}
    ranges = {cpu: tuple(c for c in home if home[c] == home[cpu]) for cpu in rank.cpus}
    return replace(rank, ranges=ranges, helper_cpus=tuple(sorted(set().union(*ranges.values()))))


def _cpus_near(machine: Machine, visible: tuple[int, ...]) -> frozenset[int]:
    """The allowed CPUs of the visible nodes or, where those have none, the nearest to them."""
    if not visible:
        return machine.allowed_cpus
    homes = {cpu: machine.nodes_of(cpu) for cpu in machine.allowed_cpus}
    cpus = {cpu for cpu, nodes in homes.items() if any(node.id in visible for node in nodes)}
    if not cpus:
        for target in visible:
            distance = {cpu: nodes[0].distance(target) for cpu, nodes in homes.items()}
            least = min(distance.values())
            cpus |= {cpu for cpu in homes if distance[cpu] == least}
    return frozenset(cpus)


def _in_team_order(machine: Machine, share: Share) -> tuple[int, ...]:
    """Threads that share a node, or a cache, are neighbours."""
    order = {cpu: (core.last_cache, -core.speed) for core in share.cores for cpu in core.cpus}
    return tuple(sorted(share.cpus, key=lambda c: (machine.nodes_of(c)[0].id, order[c], c)))


def _helper_cpus(share: Share) -> tuple[int, ...]:
    busy = [core for core in share.cores if not set(core.cpus).isdisjoint(share.cpus)]
    return tuple(sorted({cpu for core in busy for cpu in core.cpus}.union(share.reserved)))


def _warnings(machine: Machine, shares: list[Share], settings: Settings) -> Iterator[str]:
    threads = sum(len(share.cpus) for share in shares)
    if machine.cpu_quota is not None and threads > machine.cpu_quota:
        yield (
            f"{threads} thread(s) exceed the CPU quota of {machine.cpu_quota:g}, so the kernel "
            "will pause them many times a second. Raise the quota, or use fewer ranks or threads."
        )
    if settings.cpu_lists is not None:
        taken = machine.cores_with(cpu for share in shares for cpu in share.cpus)
        is_full = taken == machine.cores_with(machine.allowed_cpus)
        if is_full and len(taken) >= RESERVE_FROM * len(shares):
            yield (
                f"{names.THREADS_BIND} takes every core, so the scheduler and the API server have "
                "none, and the whole team waits whenever they run. Leave one core out of the list."
            )
        return
    if settings.openmp_places and len(shares) > 1:
        yield (
            "OpenMP's affinity variables put the threads of every rank on the same CPUs. Unset "
            f"them, or give each rank its own list in {names.THREADS_BIND}."
        )
    fewest = min(len(share.cpus) for share in shares)
    if settings.threads is not None and fewest < settings.threads:
        yield (
            f"{names.OMP_THREADS}={settings.threads} is more than a rank has room for, so it runs "
            f"{fewest} thread(s). Unset it to get one thread for each core."
        )
    used = {machine.nodes_of(core.cpus[0])[0].id for share in shares for core in share.cores}
    idle = {machine.nodes_of(cpu)[0].id for cpu in machine.allowed_cpus} - used
    if idle and settings.memory_nodes is None:
        yield (
            f"Each rank stays inside one node, which leaves node(s) {format_ids(idle)} idle. "
            f"Run {len(used | idle)} ranks, or a single one, to use them all."
        )
