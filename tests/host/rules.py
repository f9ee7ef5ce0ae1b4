"""The rules that every automatic plan holds, written apart from the code that makes plans."""

from collections import Counter

from cpu_backend.host.machine import Machine
from cpu_backend.host.plan import Plan


def check_rules(machine: Machine, ranks: int, plan: Plan) -> None:
    assert len(plan.ranks) == ranks
    _check_cpus(machine, plan)
    _check_nodes(machine, plan)
    _check_budgets(machine, plan)


def _check_cpus(machine: Machine, plan: Plan) -> None:
    ranks = len(plan.ranks)
    used = [cpu for rank in plan.ranks for cpu in rank.cpus]
    taken = [*used, *plan.reserved_cpus]
    assert all(rank.cpus for rank in plan.ranks)
    assert len(set(taken)) == len(taken)
    assert set(taken) <= machine.allowed_cpus
    assert all(set(r.cpus) <= set(r.helper_cpus) <= machine.allowed_cpus for r in plan.ranks)
    if machine.cpu_quota is not None:
        assert len(used) <= max(machine.cpu_quota, ranks)

    core_of = {cpu: core for core in machine.cores for cpu in core.cpus}
    cores = {core_of[cpu] for cpu in machine.allowed_cpus}
    if ranks <= len(cores):
        assert max(Counter(map(core_of.get, taken)).values()) <= (
            4 if machine.arch == "power" else 1
        )
        assert sum(len({core_of[cpu] for cpu in rank.cpus}) for rank in plan.ranks) == len(
            {core_of[cpu] for cpu in used}
        )
    if len(cores) < 16:
        assert not plan.reserved_cpus

    idle = cores - {core_of[cpu] for cpu in taken}
    if ranks == 1 and idle:
        slowest = min(core_of[cpu].speed for cpu in used)
        assert max(core.speed for core in idle) * 0.7 <= slowest, "fast cores come first"
        if machine.cpu_quota is None:
            assert max(core.speed for core in idle) < slowest, "only slow cores stay idle"


def _check_nodes(machine: Machine, plan: Plan) -> None:
    for rank in plan.ranks:
        assert rank.memory_nodes
        assert set(rank.memory_nodes) <= machine.allowed_nodes
        homes = [node for node in machine.nodes if set(node.cpus) & set(rank.cpus)]
        if len(plan.ranks) > 1:
            assert any(set(rank.cpus) <= set(node.cpus) for node in homes)
        assert {node.id for node in homes} & machine.allowed_nodes <= set(rank.memory_nodes)
    hosts = [node for node in machine.nodes if set(node.cpus) & machine.allowed_cpus]
    if all(node.id in machine.allowed_nodes for node in hosts):
        used = {node for rank in plan.ranks for node in rank.memory_nodes}
        assert used <= {node.id for node in hosts}, "local memory serves"


def _check_budgets(machine: Machine, plan: Plan) -> None:
    total = sum(rank.memory.available for rank in plan.ranks if rank.memory)
    for pool in (machine.memory, machine.cgroup_memory):
        assert pool is None or total <= pool.available
    used = {node for rank in plan.ranks for node in rank.memory_nodes}
    pools = [node.memory for node in machine.nodes if node.id in used]
    if all(pools):
        assert all(rank.memory for rank in plan.ranks)
        assert total <= sum(pool.available for pool in pools if pool)
