"""Placement decisions, one situation at a time."""

from dataclasses import replace

import pytest

from cpu_backend.errors import Refusal
from cpu_backend.host.machine import Core, Node
from cpu_backend.host.placement import share_with_neighbours
from tests.host.machines import GIB, gib, machine, plan


def cpus(placed):
    return [list(rank.cpus) for rank in placed.ranks]


def with_speeds(*speeds):
    cores = tuple(Core((cpu,), speed) for cpu, speed in enumerate(speeds))
    return machine(cores=len(speeds)), cores


def test_two_replicas_get_different_cores_and_nodes():
    placed = plan(machine(nodes=2, cores=4, smt=2), 2)
    assert cpus(placed) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [rank.memory_nodes for rank in placed.ranks] == [(0,), (1,)]


def test_ranks_that_share_a_node_split_its_cores_and_memory():
    placed = plan(machine(nodes=2, cores=4), 4)
    assert cpus(placed) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [rank.memory for rank in placed.ranks] == [gib(32)] * 4


def test_nodes_left_idle_are_reported():
    assert "node(s) 2-3 idle" in plan(machine(nodes=4), 2).warnings[0]


def test_power_runs_up_to_four_threads_on_a_core():
    assert cpus(plan(machine(cores=2, smt=8, arch="power"))) == [list(range(8))]
    assert cpus(plan(machine(cores=4, smt=8, arch="power", cpu_quota=4.0))) == [[0, 1, 2, 3]]


def test_siblings_serve_only_when_ranks_outnumber_cores():
    assert sorted(cpus(plan(machine(cores=2, smt=2), 4))) == [[0], [1], [2], [3]]
    with pytest.raises(Refusal, match=r"5 ranks.*only 4 \(0-3\)"):
        plan(machine(cores=2, smt=2), 5)


@pytest.mark.parametrize(("cores", "threads"), [(1, 1), (2, 2), (15, 15), (16, 15), (96, 95)])
def test_only_a_large_machine_keeps_a_core_for_the_scheduler(cores, threads):
    placed = plan(machine(cores=cores))
    assert cpus(placed) == [list(range(threads))]
    assert placed.reserved_cpus == tuple(range(threads, cores))


@pytest.mark.parametrize(("quota", "threads"), [(0.2, 1), (1.9, 1), (7.65, 7), (32.0, 31)])
def test_threads_stay_within_the_quota(quota, threads):
    placed = plan(machine(nodes=2, cores=48, cpu_quota=quota))
    assert len(placed.ranks[0].cpus) == threads
    assert sum(cpu < 48 for cpu in placed.ranks[0].cpus) == (threads + 1) // 2
    assert bool(placed.warnings) == (quota < 1)


@pytest.mark.parametrize(
    ("speeds", "quota", "chosen"),
    [
        ([0.3] * 4 + [1.0] * 4, None, [4, 5, 6, 7]),
        ([0.6] * 8 + [1.0] * 2, None, [8, 9, *range(8)]),  # too many to leave idle
        ([0.6] * 8 + [1.0] * 2, 2.0, [8, 9]),
        ([0.9, 0.9, 1.0, 1.0], 2.0, [2, 3]),
    ],
)
def test_fast_cores_come_first(speeds, quota, chosen):
    host, cores = with_speeds(*speeds)
    assert cpus(plan(replace(host, cores=cores, cpu_quota=quota))) == [chosen]


def test_a_node_without_memory_and_one_without_cpus():
    nodes = (
        Node(0, (0, 1), gib(0), {1: 20, 2: 12}),
        Node(1, (2, 3), gib(16), {0: 20, 2: 20}),
        Node(2, (), gib(32), {0: 12, 1: 20}),
    )
    host = replace(machine(nodes=2, cores=2), nodes=nodes, allowed_nodes=frozenset({1, 2}))
    assert [(r.cpus, r.memory_nodes) for r in plan(host, 2).ranks] == [
        ((0, 1), (2,)),
        ((2, 3), (1,)),
    ]
    assert all(rank.cpus for rank in plan(host, 3).ranks)


@pytest.mark.parametrize(("need", "nodes"), [(60, (0,)), (100, (0, 1)), (200, (0, 1, 2))])
def test_cpu_less_memory_is_the_last_resort(need, nodes):
    host = machine(nodes=2, allowed_cpus=frozenset(range(8)), allowed_nodes=frozenset({0, 1, 2}))
    placed = plan(replace(host, nodes=(*host.nodes, Node(2, (), gib(512)))), need=need * GIB)
    assert placed.ranks[0].memory_nodes == nodes
    assert bool(placed.warnings) == (len(nodes) > 1)


def test_visible_nodes_choose_cpus_and_memory_in_their_order():
    placed = plan(machine(nodes=4, cores=2), 2, CPU_VISIBLE_MEMORY_NODES="3, 1")
    assert [(r.cpus, r.memory_nodes) for r in placed.ranks] == [((6, 7), (3,)), ((2, 3), (1,))]
    assert not placed.warnings


def test_a_visible_node_without_cpus_brings_the_nearest_ones():
    host = machine(nodes=2, cores=2, allowed_nodes=frozenset({0, 1, 2}))
    nodes = (host.nodes[0], replace(host.nodes[1], distances={2: 13}), Node(2, (), gib(16)))
    [rank] = plan(replace(host, nodes=nodes), CPU_VISIBLE_MEMORY_NODES="2").ranks
    assert (rank.cpus, rank.memory_nodes) == ((2, 3), (2,))


@pytest.mark.parametrize("value", ["2", "0,7", "first", ","])
def test_unusable_visible_nodes_are_refused(value):
    with pytest.raises(Refusal, match=f"CPU_VISIBLE_MEMORY_NODES='{value}'.*nodes 0-1"):
        plan(machine(nodes=2), CPU_VISIBLE_MEMORY_NODES=value)


@pytest.mark.parametrize(
    ("ranks", "count", "threads"), [(1, 0, [32]), (1, 3, [29]), (2, 2, [15, 15])]
)
def test_the_users_reserve_is_exact(ranks, count, threads):
    placed = plan(machine(nodes=2, cores=16), ranks, VLLM_CPU_NUM_OF_RESERVED_CPU=str(count))
    assert [len(rank.cpus) for rank in placed.ranks] == threads
    assert len(placed.reserved_cpus) == count


def test_a_reserve_takes_idle_slow_cores_first():
    host, cores = with_speeds(1.0, 1.0, 0.3, 0.3)
    placed = plan(replace(host, cores=cores), VLLM_CPU_NUM_OF_RESERVED_CPU="1")
    assert (cpus(placed), placed.reserved_cpus) == ([[0, 1]], (3,))


def test_a_reserve_of_every_core_is_refused():
    with pytest.raises(Refusal, match=r"RESERVED_CPU=8.*at most 7"):
        plan(machine(), VLLM_CPU_NUM_OF_RESERVED_CPU="8")


@pytest.mark.parametrize(
    ("wanted", "threads"), [("2", 2), ("6", 6), ("3,1", 3), ("64", 8), ("", 4)]
)
def test_omp_num_threads_is_honoured_up_to_the_cpus(wanted, threads):
    placed = plan(machine(cores=4, smt=2), OMP_NUM_THREADS=wanted)
    assert cpus(placed) == [list(range(threads))]
    assert placed.ranks[0].env["OMP_NUM_THREADS"] == (wanted or "4")
    assert bool(placed.warnings) == (wanted == "64")


def test_omp_thread_limit_caps_the_team():
    assert cpus(plan(machine(), OMP_THREAD_LIMIT="3")) == [[0, 1, 2]]


def test_openmp_affinity_with_several_ranks_is_reported():
    assert not plan(machine(), OMP_PLACES="cores").warnings
    assert "every rank on the same CPUs" in plan(machine(), 2, OMP_PLACES="cores").warnings[0]


def test_a_small_quota_without_a_cpuset_pins_no_thread():
    placed = plan(machine(nodes=2, cores=16, cpu_quota=4.0))
    [rank] = placed.ranks
    ranges = [rank.cpus_of_thread(cpu) for cpu in rank.cpus]
    assert not placed.pin
    assert ranges == [tuple(range(16))] * 2 + [tuple(range(16, 32))] * 2
    assert plan(machine(cores=32, cpu_quota=4.0, allowed_cpus=frozenset(range(4)))).pin


@pytest.mark.parametrize(
    ("cores", "listed", "warns"), [(32, 32, True), (32, 31, False), (8, 8, False)]
)
def test_a_manual_list_that_leaves_the_scheduler_no_core(cores, listed, warns):
    placed = plan(machine(cores=cores), VLLM_CPU_OMP_THREADS_BIND=f"0-{listed - 1}")
    assert any("takes every core" in warning for warning in placed.warnings) == warns


def test_busy_servers_each_get_cores_of_every_node():
    [rank] = plan(machine(nodes=2, cores=3)).ranks
    assert [share_with_neighbours(rank, i, 3).cpus for i in range(3)] == [(0, 3), (1, 4), (2, 5)]
    crowded = share_with_neighbours(rank, 6, 7)
    assert [crowded.cpus_of_thread(cpu) for cpu in crowded.cpus] == [rank.cpus]
