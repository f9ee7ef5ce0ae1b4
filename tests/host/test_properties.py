"""Plans for generated machines."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from cpu_backend.host.machine import Core, Machine, Node
from cpu_backend.host.servers import one_server, server_per_node
from cpu_backend.host.settings import read_settings
from tests.host.machines import GIB, gib, plan
from tests.host.rules import check_rules

seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@st.composite
def machines(draw):
    """Sparse ids, uneven nodes with or without CPUs and memory, mixed cores, any limits."""
    random = draw(st.randoms(use_true_random=True))
    ids = sorted(random.sample(range(256), random.choice([1, 1, 2, 3, 4, 8])))
    sizes = [random.choice([1, 4, 17, 32]), *(random.choice([0, 1, 2, 6, 16]) for _ in ids[1:])]
    smt = random.choice([1, 2, 4, 8])
    speeds = random.choice([[1.0], [1.0], [1.0, 0.95], [1.0, 0.3], [1.0, 0.8, 0.55]])
    free = random.sample(range(sum(sizes) * smt + 8), sum(sizes) * smt)
    cores, nodes = [], []
    for node, size in zip(ids, sizes, strict=True):
        widths = [random.choice([smt, smt, smt, 1]) for _ in range(size)]
        own = [
            Core(tuple(sorted(free.pop() for _ in range(w))), random.choice(speeds)) for w in widths
        ]
        total = random.choice([16, 64] if node == ids[-1] else [0, 16, 64])
        distances = {other: 10 if other == node else random.choice([12, 20, 32]) for other in ids}
        cpus = tuple(sorted(cpu for core in own for cpu in core.cpus))
        nodes.append(Node(node, cpus, gib(total, total * random.random()), distances))
        cores += own

    def some(items):
        everything = random.random() < 0.6
        return frozenset(
            items if everything else random.sample(items, random.randint(1, len(items)))
        )

    return Machine(
        arch=random.choice(["x86", "arm", "power"]),
        features=frozenset(),
        cores=tuple(sorted(cores, key=lambda core: core.cpus)),
        nodes=tuple(nodes),
        allowed_cpus=some([cpu for core in cores for cpu in core.cpus]),
        allowed_nodes=some([node.id for node in nodes if node.has_memory]),
        cgroup_memory=random.choice([None, gib(20, 12)]),
        cpu_quota=random.choice([None, None, None, 0.5, 2.0, 7.65, 40.0]),
    )


def ranks_for(machine, wanted):
    return min(wanted, len(machine.allowed_cpus))


def inside(machine, server):
    return replace(machine, allowed_cpus=server.cpus, allowed_nodes=server.memory_nodes)


@seeded
@given(machines(), st.sampled_from([1, 1, 2, 3, 4, 8, 20]))
def test_plans_hold_the_rules(machine, wanted):
    ranks = ranks_for(machine, wanted)
    check_rules(machine, ranks, plan(machine, ranks))


@seeded
@given(machines(), st.integers(1, 4), st.integers(0, 200))
def test_ranks_that_see_different_free_memory_agree_on_cpus(machine, wanted, need):
    ranks = ranks_for(machine, wanted)
    fuller = [replace(n, memory=replace(n.memory, available=0)) for n in machine.nodes]
    later = plan(replace(machine, nodes=tuple(fuller)), ranks, need * GIB)
    assert [r.cpus for r in later.ranks] == [r.cpus for r in plan(machine, ranks).ranks]


@seeded
@given(machines(), st.integers(1, 4))
def test_a_launched_server_comes_to_the_launchers_plan(machine, wanted):
    ranks = ranks_for(machine, wanted)
    server = one_server(machine, ranks, read_settings({}))
    again = plan(inside(machine, server), ranks, **server.env)
    assert [r.cpus for r in again.ranks] == [r.cpus for r in plan(machine, ranks).ranks]


@seeded
@given(machines())
def test_replicas_share_neither_cpus_nor_quota_nor_memory(machine):
    servers = server_per_node(machine, 1, read_settings({}))
    ranks = [plan(inside(machine, server), **server.env).ranks[0] for server in servers]
    cpus = [cpu for rank in ranks for cpu in rank.cpus]
    assert len(set(cpus)) == len(cpus) <= max(machine.cpu_quota or len(cpus), 1)
    pools = [machine.cgroup_memory] if machine.cgroup_memory else [n.memory for n in machine.nodes]
    rounding = len(servers) * 2**20
    assert sum(r.memory.available for r in ranks) <= sum(p.available for p in pools) + rounding
