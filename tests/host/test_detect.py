"""Kinds of machine that the snapshots lack, as trees of files."""

import os

import psutil
import pytest

from cpu_backend.cli.main import main
from cpu_backend.errors import Refusal
from cpu_backend.host import detect
from cpu_backend.host.detect import read_machine
from cpu_backend.host.isa import select_variant
from cpu_backend.host.sysroot import Sysroot
from tests.host.machines import CPU, GIB, NODE, cpu_files, gib, meminfo, node_files, plan, write

TWO_NODES = (cpu_files(8), node_files(0, "0-3", 16), node_files(1, "4-7", 32))


def test_no_node_directory_and_offline_cpus(tmp_path):
    offline = {f"{CPU}/online": "0-2,5", f"{CPU}/cpu2/topology/thread_siblings_list": "2-3"}
    machine = read_machine(write(tmp_path, cpu_files(8), meminfo(16, 12), offline))
    assert [(n.id, n.cpus, n.memory) for n in machine.nodes] == [(0, (0, 1, 2, 5), gib(16, 12))]
    assert plan(machine).ranks[0].cpus == (0, 1, 2, 5)


def test_an_old_kernel_shows_offline_cpus_by_a_flag_or_a_missing_topology(tmp_path):
    files = {f"{CPU}/online": "", f"{CPU}/cpu1/online": 0, f"{CPU}/cpu3/crash_notes": 0}
    assert read_machine(write(tmp_path, cpu_files(3), files)).cpus == (0, 2)


def test_started_under_numactl_or_taskset(tmp_path):
    status = {"proc/self/status": "Cpus_allowed_list:\t4-7\nMems_allowed_list:\t0-1"}
    [rank] = plan(read_machine(write(tmp_path, *TWO_NODES, status))).ranks
    assert (rank.cpus, rank.memory_nodes, rank.memory) == ((4, 5, 6, 7), (1,), gib(32))


@pytest.mark.parametrize(
    ("policy", "nodes"),
    [("bind:1", {1}), ("bind=static:1", {1}), ("interleave:0-1", {0, 1}), ("prefer:1", {0, 1})],
)
def test_inherited_memory_policy(tmp_path, policy, nodes):
    maps = {"proc/self/numa_maps": f"55c5dc5f3000 {policy} file=/usr/bin/python mapped=2 N0=2"}
    assert read_machine(write(tmp_path, *TWO_NODES, maps)).allowed_nodes == nodes


@pytest.mark.parametrize(
    ("policy", "kind", "nodes"),
    [
        ("prefer:1", "preferred", (1,)),
        ("prefer (many):1", "preferred", (1,)),
        ("interleave:0-1", "interleave", (0, 1)),
        ("weighted interleave:0-1", "interleave", (0, 1)),
    ],
)
def test_the_plan_shows_a_policy_that_places_every_page(tmp_path, capsys, policy, kind, nodes):
    write(tmp_path, *TWO_NODES, {"proc/self/numa_maps": f"55c5dc5f3000 {policy} anon=2 N0=2"})
    assert [rank.memory_nodes for rank in plan(read_machine(tmp_path), 2).ranks] == [nodes] * 2
    assert main(["plan", "--sysroot", str(tmp_path)]) == 0
    assert f"inherited policy ({kind})" in capsys.readouterr().out


def test_threads_that_share_an_l3_are_neighbours(tmp_path):
    caches = {
        f"{CPU}/cpu{n}/cache/index3/shared_cpu_list": ("0,2,4,6", "1,3,5,7")[n % 2]
        for n in range(8)
    }
    [rank] = plan(read_machine(write(tmp_path, cpu_files(8), caches))).ranks
    assert rank.cpus == (0, 2, 4, 6, 1, 3, 5, 7)


@pytest.mark.parametrize(
    ("lists", "threads"),
    [
        ({"cpu_atom": "6-13", "cpu_lowpower": "14-15"}, 14),  # Arrow Lake H
        ({"cpu_atom": "6-15"}, 6),  # Meteor Lake
    ],
)
def test_low_power_cores_stay_idle(tmp_path, lists, threads):
    kinds = {f"sys/devices/{name}/cpus": cpus for name, cpus in lists.items()}
    tops = [5_100_000] * 6 + [4_400_000] * 8 + [2_500_000] * 2
    speeds = {f"{CPU}/cpu{n}/cpufreq/cpuinfo_max_freq": top for n, top in enumerate(tops)}
    [rank] = plan(read_machine(write(tmp_path, cpu_files(16), kinds, speeds))).ranks
    assert sorted(rank.cpus) == list(range(threads))


def test_nodes_that_list_the_same_cpus_are_pooled(tmp_path):
    nodes = [node_files(node, "0-7", 8) for node in range(4)]
    machine = read_machine(write(tmp_path, cpu_files(8), *nodes))
    [rank] = plan(machine).ranks
    assert (len(rank.cpus), rank.memory_nodes, rank.memory) == (8, (0, 1, 2, 3), gib(32))
    assert [(r.cpus, r.memory) for r in plan(machine, 2).ranks] == [
        ((0, 1, 2, 3), gib(16)),
        ((4, 5, 6, 7), gib(16)),
    ]


def test_distances_follow_sparse_node_ids(tmp_path):
    nodes = [
        node_files(0, "0-3", 0, [10, 30, 12]),
        node_files(2, "4-7", 16, [30, 10, 30]),
        node_files(16, "", 16, [12, 30, 10]),
    ]
    ranks = plan(read_machine(write(tmp_path, cpu_files(8), *nodes)), 2).ranks
    assert [rank.memory_nodes for rank in ranks] == [(16,), (2,)]


@pytest.mark.parametrize(
    "cache",
    [{"Active(file)": 3, "Inactive(file)": 4, "FilePages": 9}, {"FilePages": 9, "Shmem": 2}],
)
def test_reclaimable_page_cache_counts_as_free(tmp_path, cache):
    sizes = {"MemTotal": 16, "MemFree": 1, "SReclaimable": 1, **cache}
    text = "\n".join(f"Node 0 {key}:   {size * 2**20} kB" for key, size in sizes.items())
    write(tmp_path, cpu_files(2), node_files(0, "0-1", 16), {f"{NODE}/node0/meminfo": text})
    assert plan(read_machine(tmp_path)).ranks[0].memory == gib(16, 9)


def test_nodes_of_unknown_size_share_the_machines_memory(tmp_path):
    lists = {f"{NODE}/node0/cpulist": "0-1", f"{NODE}/node1/cpulist": "2-3"}
    machine = read_machine(write(tmp_path, cpu_files(4), lists, meminfo(64, 32)))
    assert [rank.memory for rank in plan(machine, 2).ranks] == [gib(32, 16)] * 2


def per_cpu(name, fast, slow):
    return {f"{CPU}/cpu{cpu}/{name}": slow if cpu < 4 else fast for cpu in range(8)}


@pytest.mark.parametrize(
    ("files", "first"),
    [
        (per_cpu("cpu_capacity", 1024, 400), 4),
        (per_cpu("cpufreq/cpuinfo_max_freq", 3_000_000, 1_500_000), 4),
        ({"sys/devices/cpu_atom/cpus": "0-3"}, 4),
        (per_cpu("cpufreq/cpuinfo_max_freq", 5_200_000, 4_900_000), 0),
        (per_cpu("acpi_cppc/highest_perf", 255, 166) | {"proc/cpuinfo": "AuthenticAMD"}, 0),
        ({f"{CPU}/cpu7/cpu_capacity": 1024}, 0),
    ],
)
def test_four_fast_and_four_slow_cores(tmp_path, files, first):
    [rank] = plan(read_machine(write(tmp_path, cpu_files(8), files))).ranks
    assert sorted(rank.cpus) == list(range(first, 8))


def test_a_sandbox_with_only_cpuinfo(tmp_path):
    flags = ["avx2 fma f16c avx512f", "avx2 fma f16c"]
    blocks = (
        f"processor\t: {n}\nphysical id\t: 0\ncore id\t\t: {n % 2}\nflags\t\t: {flags[n % 2]}"
        for n in range(4)
    )
    machine = read_machine(write(tmp_path, {"proc/cpuinfo": "\n\n".join(blocks)}))
    assert [core.cpus for core in machine.cores] == [(0, 2), (1, 3)]
    assert (machine.arch, machine.features) == ("x86", {"avx2", "fma", "f16c"})
    assert select_variant(machine, None).name == "avx2"
    assert select_variant(machine, "generic").name == "generic"


@pytest.mark.parametrize(("isa", "cause"), [("avx2", "CPU lacks"), ("sse9", "not a kernel")])
def test_a_variant_that_cannot_run_is_refused(tmp_path, isa, cause):
    machine = read_machine(write(tmp_path, cpu_files(1), {"proc/cpuinfo": "flags : avx2 fma"}))
    with pytest.raises(Refusal, match=f"CPU_BACKEND_ISA={isa}.*{cause}.*Choose generic"):
        select_variant(machine, isa)


@pytest.mark.parametrize("damage", ["", "\0", "garbage -1", "9" * 30 + "-x"])
def test_damaged_files_leave_a_usable_machine(tmp_path, damage):
    names = [name for table in TWO_NODES for name in table] + ["proc/cpuinfo", "proc/self/cgroup"]
    machine = read_machine(write(tmp_path, dict.fromkeys(names, damage)))
    assert machine.arch == "unknown"
    assert plan(machine).ranks[0].cpus == tuple(range(8))


def test_this_host_agrees_with_psutil():
    machine = read_machine()
    assert machine.allowed_cpus == os.sched_getaffinity(0)
    assert len(machine.cpus) == psutil.cpu_count()
    assert machine.memory.total == psutil.virtual_memory().total


def test_without_proc_and_sys_the_kernel_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(detect, "THIS_HOST", Sysroot(tmp_path))
    [rank] = plan(read_machine()).ranks
    assert set(rank.cpus) <= os.sched_getaffinity(0) and rank.cpus
    assert rank.memory.total == psutil.virtual_memory().total > GIB
